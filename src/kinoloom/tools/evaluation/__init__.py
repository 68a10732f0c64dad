"""Evaluation: the held-out loss, and scored videos of fixed items, which tell whether a run is getting better."""
