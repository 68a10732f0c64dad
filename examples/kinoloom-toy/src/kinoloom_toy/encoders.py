"""A codec and a text encoder that have no weights."""

import torch
import torch.nn.functional as F

from kinoloom.plugin import EncodeRequest, Pixels, Tensors, to_pixels, to_tensor


class Thumbnails:
    """A codec whose latents are the video itself, `shrink` times smaller."""

    def __init__(self, shrink: int) -> None:
        self.factors = (1, shrink, shrink)

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        """From uint8 frames [T, H, W, 3] to the posterior's `mean` and `std`, each [3, T, H / shrink, W / shrink]."""
        mean = F.avg_pool3d(to_tensor(pixels[0], torch.device("cpu"), torch.float32), self.factors)[0]
        return {"mean": mean, "std": torch.zeros_like(mean)}

    def decode(self, latents: torch.Tensor) -> Pixels:
        return to_pixels(F.interpolate(latents[None].float(), scale_factor=self.factors))


def encode_bytes(request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
    """A one-hot row for each byte of the prompt, [tokens, 256]. A first token serves the empty prompt."""
    return {"text": F.one_hot(torch.tensor([0, *request.text.encode()]), 256).float()}
