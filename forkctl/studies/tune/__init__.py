"""Searches for the best flags, and confirms them. It joins planning, measuring and statistics."""
