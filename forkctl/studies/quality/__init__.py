"""The quality check: how far each cell's probabilities are from its baseline's, on a text."""
