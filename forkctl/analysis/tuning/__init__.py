"""What a search for the best flags has shown."""
