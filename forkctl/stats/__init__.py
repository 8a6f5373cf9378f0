"""What a run's measurements show: intervals, pairs, stalls and verdicts. It starts no process."""
