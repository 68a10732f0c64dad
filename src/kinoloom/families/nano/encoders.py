"""A codec and a text encoder that have no weights."""

import math
from itertools import product

import numpy as np
import torch
from torch import Tensor

from kinoloom.core import rng
from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest, Tensors
from kinoloom.families.common.codec import to_pixels, to_tensor
from kinoloom.families.nano import CHANNELS, MOST_WORDS, TEXT_WIDTH, words_of

_SPAN, _SIDE = 4, 8
_PLACE_WIDTH = 16


class CosineCodec:
    """Keeps the slowest cosine waves of each 4×8×8 patch, like a very lossy JPEG in three dimensions."""

    def __init__(self) -> None:
        colours = torch.nn.functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
        waves = product(range(3), range(_SPAN), range(_SIDE), range(_SIDE))
        kept = sorted(waves, key=lambda wave: _pace(*wave[1:]) * (1.3 if wave[0] else 1))[:CHANNELS]
        self.basis = torch.stack(
            [
                torch.einsum("c,t,y,x->ctyx", colours[c], _wave(t, _SPAN), _wave(y, _SIDE), _wave(x, _SIDE))
                for c, t, y, x in kept
            ]
        )
        # Pictures hold less of the faster waves, so those are raised somewhat.
        self.gain = torch.tensor([math.sqrt(1 + _pace(*wave[1:])) / 6 for wave in kept]).view(-1, 1, 1, 1)

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        video = to_tensor(pixels[0], torch.device("cpu"), torch.float32)[0]
        video = torch.cat([video[:, :1].expand(-1, _SPAN - 1, -1, -1), video], dim=1)  # the first frame fills a patch
        patches = video.unflatten(3, (-1, _SIDE)).unflatten(2, (-1, _SIDE)).unflatten(1, (-1, _SPAN))
        mean = torch.einsum("cfthywx,kctyx->kfhw", patches, self.basis) * self.gain
        return {"mean": mean, "std": torch.zeros(1, 1, 1, 1)}

    def decode(self, latents: Tensor) -> Pixels:
        patches = torch.einsum("kfhw,kctyx->cfthywx", latents.float().cpu() / self.gain, self.basis)
        return to_pixels(patches.flatten(5, 6).flatten(3, 4).flatten(1, 2)[None, :, _SPAN - 1 :])


def _pace(t: int, y: int, x: int) -> float:
    return math.hypot(1.25 * t, y, x)


def _wave(frequency: int, length: int) -> Tensor:
    wave = torch.cos(math.pi * frequency * (torch.arange(length) + 0.5) / length)
    return wave / wave.norm()


def encode_words(request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
    """A token for each word: a random vector that the word's hash picks, and another for its place."""
    words = words_of(request.text)[:MOST_WORDS]
    view = request.options.get("view", 0)
    rows = [
        np.concatenate([_vector(TEXT_WIDTH - _PLACE_WIDTH, word), _vector(_PLACE_WIDTH, place, view)])
        for place, word in enumerate(words)
    ]
    return {"text": torch.from_numpy(np.stack(rows))}


def _vector(width: int, *name: int | str) -> np.ndarray:
    return rng.generator("nano", *name).standard_normal(width, np.float32)
