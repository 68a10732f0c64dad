"""What musubi-tuner's cache files hold for each model, to and from the results of our jobs."""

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
    """By default, a file holds a window's latents as the network takes them, and no conditions."""

    family: Any
    id: ClassVar[str]
    architecture: ClassVar[str]
    states: ClassVar[Mapping[str, str]]
    """Our name for each tensor of a text file, and musubi's."""
    fixed: ClassVar[Mapping[str, tuple[torch.dtype, bool]]] = {}
    """Tensors that always have one type, and whether their key says so."""
    caution: ClassVar[str] = ""
    """What to know before training on musubi's own files."""

    def text_request(self, example: Example) -> EncodeRequest:
        return next(request for request in self.family.prompt_requests(example.spec, 0) if request.encoder == TEXT)

    def write_text(self, states: Tensors) -> Tensors:
        return {theirs: states[ours] for ours, theirs in self.states.items()}

    def read_text(self, stored: Tensors) -> Tensors:
        return {ours: stored[theirs] for ours, theirs in self.states.items() if len(stored[theirs])}

    def write_window(self, examples: Examples, result: Result) -> Tensors:
        return {"latents": self.unscaled(result(self._target(examples))["mean"])}

    def read_window(self, examples: Examples, stored: Tensors) -> Entries:
        yield self._target(examples), self._posterior(stored["latents"])

    def unscaled(self, latents: Tensor) -> Tensor:
        return latents

    def scaled(self, latents: Tensor) -> Tensor:
        return latents

    def _posterior(self, latents: Tensor) -> Tensors:
        """musubi keeps no spread, so every step gets the same latents."""
        return {"mean": self.scaled(latents.float()).contiguous(), "std": torch.zeros(1, 1, 1, 1)}

    def _target(self, examples: Examples) -> EncodeRequest:
        return self.family.latent_request(next(iter(examples.values())).targets[0])

    def _conditions(self, example: Example) -> list[tuple[int, EncodeRequest]]:
        return [(condition.at, requests[0]) for condition, requests in self.family.condition_requests(example.spec)]

    def _vision(self, example: Example) -> list[EncodeRequest]:
        return [request for request in self.family.prompt_requests(example.spec, 0) if request.encoder != TEXT]


class Hunyuan(Model):
    id, architecture = "hv15", "hunyuan_video_1_5"
    states: ClassVar = {"text": "varlen_vl_embed", "glyph": "varlen_byt5_embed"}
    fixed: ClassVar = {"latents_image": (torch.float32, True)}

    def write_text(self, states: Tensors) -> Tensors:
        width = self.family.transformer_config.values.get("text_embed_2_dim", 1472)
        return super().write_text({"glyph": torch.zeros(0, width)} | states)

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
    """The conditions are the window's first and last latent frames, where we encode those pictures alone."""

    id, architecture = "k5", "kandinsky5"
    states: ClassVar = {"text": "text_embeds", "pooled": "pooled_embed"}
    caution = (
        "musubi-tuner encodes the captions of videos with the template for images; --only latents leaves them out."
    )

    def write_text(self, states: Tensors) -> Tensors:
        return super().write_text(states) | {"attention_mask": torch.ones(len(states["text"]), dtype=torch.bool)}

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
    """The condition is a mask of the given frames, and then the latents of a video that holds only those."""

    id = architecture = "wan"
    states: ClassVar = {"text": "varlen_t5"}
    fixed: ClassVar = {"clip": (torch.float16, False)}

    def write_window(self, examples: Examples, result: Result) -> Tensors:
        tensors = super().write_window(examples, result)
        for example, request in self._conditioned(examples)[:1]:
            tensors["latents_image"] = torch.cat([self._mask(request, tensors["latents"]), result(request)["mean"]])
            if seen := [state for request in self._vision(example) for state in result(request).values()]:
                tensors["clip"] = torch.cat(seen)
        return tensors

    def read_window(self, examples: Examples, stored: Tensors) -> Entries:
        yield from super().read_window(examples, stored)
        for example, request in self._conditioned(examples) if "latents_image" in stored else ():
            mask = self._mask(request, stored["latents"])
            if torch.equal(stored["latents_image"][: len(mask)].float(), mask):
                yield request, self._posterior(stored["latents_image"][len(mask) :])
                requests = self._vision(example) if "clip" in stored else []
                for each, states in zip(requests, stored["clip"].chunk(len(requests)) if requests else (), strict=True):
                    yield each, {each.options["state"]: states.clone()}

    def _conditioned(self, examples: Examples) -> list[tuple[Example, EncodeRequest]]:
        """i2v first, as a file has room for one task. The 5B model has no such condition."""
        pairs = (
            (examples[task], request) for task in sorted(examples) for _, request in self._conditions(examples[task])
        )
        return [(example, request) for example, request in pairs if "place" in request.options]

    def _mask(self, request: EncodeRequest, latents: Tensor) -> Tensor:
        """A channel for each of the pixel frames in a latent frame. The first frame fills all of its own."""
        span = self.family.geometry.temporal
        given = torch.zeros(request.options["frames"])
        given[request.options["place"]] = 1
        channels = torch.cat([given[:1].repeat(span - 1), given]).view(-1, span).T
        return channels[..., None, None].expand(-1, -1, *latents.shape[2:])


_MODELS = {"hunyuan15": Hunyuan, "kandinsky5": Kandinsky, "wan": Wan}


def model_of(family: Family) -> Model:
    name = family.settings.family
    if name not in _MODELS:
        raise InputError(f"musubi-tuner has no cache files for {name}; they exist for {', '.join(_MODELS)}.")
    return _MODELS[name](family)
