"""Finding copies of a shot: hashes propose pairs, and a comparison frame by frame decides."""
