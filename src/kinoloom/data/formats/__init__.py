"""Source formats. Each lists clips, and all of them end in an index."""
