"""Where the time of a decode step goes, seen through CUPTI in a process that is never timed."""
