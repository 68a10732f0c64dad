"""Writing trained weights for other programs, and reading their LoRAs."""
