"""Upstream sources and the patch series."""
