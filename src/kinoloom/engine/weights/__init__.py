"""Making a network: building it empty, adding an adapter, and pouring weights into it."""
