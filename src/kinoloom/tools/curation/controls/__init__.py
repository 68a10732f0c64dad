"""Depth and tracked objects, written as the controls and loss masks that training reads."""
