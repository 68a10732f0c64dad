"""Pages that work offline: what a scan found, and how a run is going. Nothing here loads a model."""
