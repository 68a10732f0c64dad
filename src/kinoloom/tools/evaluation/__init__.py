"""Fixed comparisons that tell whether a run is getting better."""
