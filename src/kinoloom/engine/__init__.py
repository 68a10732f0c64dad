"""Running a family: its weights, memory, parallelism, cache and checkpoints, and sampling and training."""
