"""A toy data set of moving shapes, simple enough to learn in minutes and to score from pixels."""
