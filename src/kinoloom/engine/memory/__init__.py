"""Ways to train in less device memory, for any family's blocks."""
