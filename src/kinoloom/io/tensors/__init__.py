"""Tensor files: checkpoints, mapped weights and quantized matrices."""
