"""Making a network: building it on the meta device, adding LoRA, and loading weights into it."""
