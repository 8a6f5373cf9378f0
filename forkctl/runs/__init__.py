"""What a run stores, and the table of metrics."""
