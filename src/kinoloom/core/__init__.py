"""Pure pieces that every floor shares: errors, randomness, the maths, tasks, sizes, settings, files and workers."""
