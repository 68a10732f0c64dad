"""Windows: the frames of a clip that make one sample."""
