"""Patch files: reading them, writing them and turning them into commits."""
