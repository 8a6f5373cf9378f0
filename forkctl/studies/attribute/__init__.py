"""What each patch gains by itself."""
