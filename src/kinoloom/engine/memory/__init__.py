"""Training in less GPU memory: activation checkpointing, block swapping, quantized weights and 8-bit AdamW."""
