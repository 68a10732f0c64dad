"""What exists: clips, the index that lists them, and the scanner that fills it."""
