"""The document that tells what a run found, with its writers, charts and formats."""
