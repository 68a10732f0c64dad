"""From pixels and prompts to tensors, through a cache keyed by content."""
