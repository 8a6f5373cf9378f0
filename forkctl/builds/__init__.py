"""Toolchains, build profiles, compiling and releasing."""
