"""Finding where shots begin and end, from thumbnails of every frame."""
