"""Matrices, models, drivers, scheduling and the run folder."""
