"""What a run will take, in memory and in arithmetic, known before it is under way."""
