"""Between uint8 frames and the tensors that a VAE takes."""

import torch
from torch import Tensor

from kinoloom.data.scene import Pixels


def to_tensor(pixels: Pixels, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[T, H, W, 3] in 0…255 to [1, 3, T, H, W] in −1…1. Bytes travel to the device, not floats."""
    return (torch.tensor(pixels).to(device).permute(3, 0, 1, 2)[None].float() / 127.5 - 1).to(dtype).contiguous()


def to_pixels(video: Tensor) -> Pixels:
    """The reverse of `to_tensor`."""
    return ((video[0].float() + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 3, 0).contiguous().cpu().numpy()
