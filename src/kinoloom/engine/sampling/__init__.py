"""Generating videos: from a request to a video spec, then denoising and decoding it."""
