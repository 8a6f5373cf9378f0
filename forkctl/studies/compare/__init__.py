"""Compares two runs, or two files of llama-bench output. Nothing in them is paired."""
