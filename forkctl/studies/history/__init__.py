"""A fork's runs over time."""
