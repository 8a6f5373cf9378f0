"""Whether a change is faster, and whether it is safe."""
