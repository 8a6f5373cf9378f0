"""Fills a run folder: rounds, devices and Slurm."""
