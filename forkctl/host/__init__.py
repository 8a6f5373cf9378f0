"""The CPUs, GPUs, memory and disk of this machine."""
