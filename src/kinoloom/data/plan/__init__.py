"""What each step trains on: the order of windows, and the draws of captions, conditions and noise levels."""
