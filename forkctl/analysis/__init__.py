"""Statistics, stalls and reports. Reads a run and starts no process."""
