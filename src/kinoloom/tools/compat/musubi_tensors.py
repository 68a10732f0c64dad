"""What musubi-tuner's cache files hold for each model, to and from the results of our encode requests."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.data.specs import Example
from kinoloom.families.base import TEXT, EncodeRequest, Family, Tensors
from kinoloom.families.hunyuan15.configs import latent_scaling

Result = Callable[[EncodeRequest], Tensors]
Examples = Mapping[str, Example]
"""One window, as each task that it serves sees it."""
Entries = Iterator[tuple[EncodeRequest, Tensors]]

_SUFFIXES = re.compile(r"(_\d+x\d+x\d+)?(_b?float\d+)?$")


def stored_name(name: str, tensor: Tensor, dtype: torch.dtype) -> str:
    """A tensor's key in a file, which states the type of floats, and the shape of latents."""
    shape = "_{}x{}x{}".format(*tensor.shape[1:]) if name.startswith("latents") else ""
    return f"{name}{shape}_{str(dtype).removeprefix('torch.')}" if tensor.is_floating_point() else name


def bare_name(key: str) -> str:
    return _SUFFIXES.sub("", key, count=1)


@dataclass(frozen=True)
class Model:
    """Converts one model's cache entries to and from musubi's.

    By default, a file holds a window's latents as the network takes them, and no conditions.
    """

    family: Any
    id: ClassVar[str]
    architecture: ClassVar[str]
    embeddings: ClassVar[Mapping[str, str]]
    """Our name for each tensor of a text file, and musubi's."""
    fixed: ClassVar[Mapping[str, tuple[torch.dtype, bool]]] = {}
    """Tensors that always have one dtype, and whether their key says so."""
    caution: ClassVar[str] = ""
    """What to know before training on musubi's own files."""

    def text_request(self, example: Example) -> EncodeRequest:
        return next(request for request in self.family.prompt_requests(example.spec, 0) if request.encoder == TEXT)

    def write_text(self, embeddings: Tensors) -> Tensors:
        return {theirs: embeddings[ours] for ours, theirs in self.embeddings.items()}

    def read_text(self, stored: Tensors) -> Tensors:
        return {ours: stored[theirs] for ours, theirs in self.embeddings.items() if len(stored[theirs])}

    def write_window(self, examples: Examples, result: Result) -> Tensors:
        return {"latents": self.unscaled(result(self._target(examples))["mean"])}

    def read_window(self, examples: Examples, stored: Tensors) -> Entries:
        yield self._target(examples), self._posterior(stored["latents"])

    def unscaled(self, latents: Tensor) -> Tensor:
        """Latents as musubi stores them, from latents as the network takes them. `scaled` is the inverse."""
        return latents

    def scaled(self, latents: Tensor) -> Tensor:
        return latents

    def _posterior(self, latents: Tensor) -> Tensors:
        """Latents as a cache entry. musubi keeps no standard deviation, so every step gets the same latents."""
        return {"mean": self.scaled(latents.float()).contiguous(), "std": torch.zeros(1, 1, 1, 1)}

    def _target(self, examples: Examples) -> EncodeRequest:
        return self.family.latent_request(next(iter(examples.values())).targets[0])

    def _conditions(self, example: Example) -> list[tuple[int, EncodeRequest]]:
        return [(condition.at, requests[0]) for condition, requests in self.family.condition_requests(example.spec)]

    def _vision(self, example: Example) -> list[EncodeRequest]:
        return [request for request in self.family.prompt_requests(example.spec, 0) if request.encoder != TEXT]


class Hunyuan(Model):
    id, architecture = "hv15", "hunyuan_video_1_5"
    embeddings: ClassVar = {"text": "varlen_vl_embed", "glyph": "varlen_byt5_embed"}
    fixed: ClassVar = {"latents_image": (torch.float32, True)}

    def write_text(self, embeddings: Tensors) -> Tensors:
        width = self.family.transformer_config.values.get("text_embed_2_dim", 1472)
        return super().write_text({"glyph": torch.zeros(0, width)} | embeddings)

    def write_window(self, examples: Examples, result: Result) -> Tensors:
        tensors = super().write_window(examples, result)
        if example := examples.get("i2v"):
            channels, *grid = tensors["latents"].shape
            image = torch.zeros(channels + 1, *grid)
            image[:-1, :1], image[-1, 0] = self.unscaled(result(self._conditions(example)[0][1])["mean"]), 1
            tensors |= {"latents_image": image, "siglip": result(self._vision(example)[0])["vision"]}
        return tensors

    def read_window(self, examples: Examples, stored: Tensors) -> Entries:
        yield from super().read_window(examples, stored)
        if (example := examples.get("i2v")) and "latents_image" in stored:
            yield self._conditions(example)[0][1], self._posterior(stored["latents_image"][:-1, :1])
            yield self._vision(example)[0], {"vision": stored["siglip"]}

    def unscaled(self, latents: Tensor) -> Tensor:
        shift, scale = latent_scaling(self.family.vae_config)
        return latents / scale + shift

    def scaled(self, latents: Tensor) -> Tensor:
        shift, scale = latent_scaling(self.family.vae_config)
        return (latents - shift) * scale


class Kandinsky(Model):
    """Kandinsky 5. musubi's conditions are the window's first and last latent frames; we encode those images alone."""

    id, architecture = "k5", "kandinsky5"
    embeddings: ClassVar = {"text": "text_embeds", "pooled": "pooled_embed"}
    caution = (
        "musubi-tuner encodes the captions of videos with the template for images; --only latents leaves them out."
    )

    def write_text(self, embeddings: Tensors) -> Tensors:
        mask = torch.ones(len(embeddings["text"]), dtype=torch.bool)
        return super().write_text(embeddings) | {"attention_mask": mask}

    def write_window(self, examples: Examples, result: Result) -> Tensors:
        tensors = super().write_window(examples, result)
        return tensors | {"latents_image": tensors["latents"][:, [0, -1]]}

    def read_window(self, examples: Examples, stored: Tensors) -> Entries:
        yield from super().read_window(examples, stored)
        ends = {stored["latents"].shape[1] - 1: 1, 0: 0}
        for example in examples.values():
            for at, request in self._conditions(example):
                if at in ends and request.slices[0].stream == example.targets[0].stream:
                    yield request, self._posterior(stored["latents_image"][:, [ends[at]]])


class Wan(Model):
    """Wan. musubi's condition is a mask of the conditioning frames, then the latents of a video of only those."""

    id = architecture = "wan"
    embeddings: ClassVar = {"text": "varlen_t5"}
    fixed: ClassVar = {"clip": (torch.float16, False)}

    def write_window(self, examples: Examples, result: Result) -> Tensors:
        tensors = super().write_window(examples, result)
        for example, request in self._conditioned(examples)[:1]:
            tensors["latents_image"] = torch.cat([self._mask(request, tensors["latents"]), result(request)["mean"]])
            if seen := [embedding for request in self._vision(example) for embedding in result(request).values()]:
                tensors["clip"] = torch.stack(seen).squeeze(0)  # [tokens, width], or two such for first and last
        return tensors

    def read_window(self, examples: Examples, stored: Tensors) -> Entries:
        yield from super().read_window(examples, stored)
        if "latents_image" not in stored:
            return
        for example, request in self._conditioned(examples):
            mask = self._mask(request, stored["latents"])
            if torch.equal(stored["latents_image"][: len(mask)].float(), mask):
                yield request, self._posterior(stored["latents_image"][len(mask) :])
                if "clip" in stored and (requests := self._vision(example)):
                    images = stored["clip"].flatten(0, -2)
                    for each, embeddings in zip(requests, images.chunk(len(requests)), strict=True):
                        yield each, {each.options["state"]: embeddings.clone()}

    def _conditioned(self, examples: Examples) -> list[tuple[Example, EncodeRequest]]:
        """Each example with its masked-video request, i2v first, as a file holds one task. The 5B model has none."""
        pairs = (
            (examples[task], request) for task in sorted(examples) for _, request in self._conditions(examples[task])
        )
        return [(example, request) for example, request in pairs if "place" in request.options]

    def _mask(self, request: EncodeRequest, latents: Tensor) -> Tensor:
        """The mask [4, F, H, W]: a channel for each pixel frame in a latent frame. The first frame fills all four."""
        span = self.family.geometry.temporal
        mask = torch.zeros(request.options["frames"])
        mask[request.options["place"]] = 1
        channels = torch.cat([mask[:1].repeat(span - 1), mask]).view(-1, span).T
        return channels[..., None, None].expand(-1, -1, *latents.shape[2:])


_MODELS = {"hunyuan15": Hunyuan, "kandinsky5": Kandinsky, "wan": Wan}


def model_of(family: Family) -> Model:
    name = family.settings.family
    if name not in _MODELS:
        raise InputError(f"musubi-tuner has no cache files for {name}; they exist for {', '.join(_MODELS)}.")
    return _MODELS[name](family)
