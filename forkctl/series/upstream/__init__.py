"""Upstream's commits: naming them, fetching them and keeping them."""
