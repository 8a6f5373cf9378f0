"""Lean CUDA builds: only the kernels that some models need."""
