"""What a run stores: its folder, its checkpoints, and the record that keeps a resume honest."""
