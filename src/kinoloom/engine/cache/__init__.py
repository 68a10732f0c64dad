"""Encoding pixels into latents and prompts into embeddings, through a cache keyed by content."""
