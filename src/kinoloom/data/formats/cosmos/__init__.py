"""How Cosmos lays its data out, in shards and in folders, and the camera rigs that it describes."""
