"""Measuring. The modules of this folder are what a driver is given: a job, its build and its child process."""
