"""From a matrix to checked cells, and to the run folder that waits for them."""
