"""Finds, fetches or makes the GGUF file that a MODEL names."""
