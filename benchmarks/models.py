"""Real architectures with random weights, and diffusers' stock forward pass to set beside ours."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor

from kinoloom.app.recipe import Recipe, parse_recipe
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.training.trainer import RankBatch, StepOutcome, Trainer
from kinoloom.engine.weights.building import compute_dtype, for_training, load, start_adapter
from kinoloom.engine.weights.loading import empty_network
from kinoloom.families import FAMILIES
from kinoloom.families.base import Family
from kinoloom.families.batch import Conditioning
from kinoloom.families.hunyuan15.network import HunyuanNetwork
from kinoloom.families.network import Network

_CLASSES = {
    "hunyuan15": ("HunyuanVideo15Transformer3DModel", "AutoencoderKLHunyuanVideo15"),
    "wan": ("WanTransformer3DModel", "AutoencoderKLWan"),
}
"""With their default configs, these are HunyuanVideo-1.5 and Wan 2.1 14B."""
PADDED = {"text": (1000, "text_embed_dim"), "glyph": (256, "text_embed_2_dim"), "vision": (729, "image_embed_dim")}
"""The length that diffusers' pipeline pads each embedding to, and the key of its width."""


def open_model(model: dict[str, Any]) -> Family:
    kind = FAMILIES[model["family"]]
    return kind(kind.settings_type.parse(model))


def random_model(name: str, folder: Path, *, stock: bool = False, **config: Any) -> Any:
    """A family with a real architecture, changed by `config`, and random weights. `stock` uses diffusers' forward."""
    transformer, vae = (getattr(diffusers, each) for each in _CLASSES[name])
    with torch.device("meta"):
        transformer(**config).save_config(folder / "transformer")
        vae().save_config(folder / "vae")
    family: Any = open_model({"family": name, "path": str(folder)})
    if stock:
        family.network = lambda: StockNetwork(family.transformer_config.values)
    family.weights = lambda: _random_weights(family)
    return family


def _random_weights(family: Family) -> Iterator[tuple[str, Tensor]]:
    """Random weights. Matrices of one shape are equal, which leaves the FLOPs as they are and saves minutes."""
    generator = torch.Generator().manual_seed(0)
    matrix = cache(lambda shape: torch.randn(shape, generator=generator) / (2 * shape[1:].numel() ** 0.5))
    for name, weight in empty_network(family).named_parameters():
        yield name, matrix(weight.shape) if weight.ndim > 1 else torch.full(weight.shape, float("weight" in name))


class StockNetwork(HunyuanNetwork):
    """diffusers' own forward pass, with its padding, its mask and its gradient checkpointing."""

    def __init__(self, config: dict[str, Any]) -> None:
        Network.__init__(self)
        self.transformer = diffusers.HunyuanVideo15Transformer3DModel.from_config(config)
        self.transformer.enable_gradient_checkpointing()

    def forward(self, noisy: Tensor, sigma: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        (conditioning,) = conditionings
        own, (embeddings,) = conditioning.embeddings[0], padded(conditioning, self.transformer.config).embeddings
        text_mask, glyph_mask = (
            (torch.arange(len(embeddings[name]), device=noisy.device) < len(own.get(name, ())))[None].long()
            for name in ("text", "glyph")
        )
        return self.transformer(
            hidden_states=torch.cat([noisy, self.condition_channels(noisy, conditionings)], dim=2)[:, 0],
            timestep=1000 * sigma,
            encoder_hidden_states=embeddings["text"][None],
            encoder_attention_mask=text_mask,
            encoder_hidden_states_2=embeddings["glyph"][None],
            encoder_attention_mask_2=glyph_mask,
            image_embeds=embeddings["vision"][None],
        ).sample[:, None]


def padded(conditioning: Conditioning, config: Any) -> Conditioning:
    """A conditioning with its embeddings zero-padded as diffusers' pipeline pads them."""
    (own,) = conditioning.embeddings
    embeddings = {}
    for name, (length, width) in PADDED.items():
        embedding = own.get(name, own["text"].new_zeros(0, config[width]))
        embeddings[name] = F.pad(embedding, (0, 0, 0, length - len(embedding)))
    return replace(conditioning, embeddings=(embeddings,))


def recipe_of(workload: Workload, **train: Any) -> Recipe:
    """A recipe for a workload's model and adapter, with no real data."""
    values = {
        "output": "run",
        "model": workload.family.settings.explicit(),
        "data": [{"source": "clips"}],
        "train": train,
    }
    return parse_recipe(values, Path(), "The benchmark").replace(lora=workload.lora)


def make_trainer(
    workload: Workload, device: str = "cpu", parallel: ParallelSettings | None = None, **train: Any
) -> Trainer:
    settings = TrainSettings(**{"optimizer": "adamw"} | train)
    world = World(torch.device(device), parallel or ParallelSettings())
    dtype = compute_dtype(settings.precision, world.device)
    network = for_training(workload.family, workload.tasks, workload.lora, world, dtype, settings)
    load(network, workload.family, [], world.device, settings.swap_blocks)
    if workload.lora:
        start_adapter(network, workload.lora, 0, None, workload.family.weights())
    return Trainer(network, workload.objective, settings, world, dtype, 0)


def stepper(workload: Workload, trainer: Trainer, *, pad: bool = False) -> Callable[[], StepOutcome]:
    """A function that takes an optimizer step on one captioned sample.

    With `pad`, the stock padding counts as tokens.
    """
    sample, steps = workload.sample(trainer.network), count(1)
    conditioning = replace(sample.conditioning, embeddings=({"text": sample.conditioning.embeddings[0]["text"]},))
    sample = replace(
        sample, conditioning=padded(conditioning, trainer.network.transformer.config) if pad else conditioning
    )
    return lambda: trainer.step(next(steps), RankBatch([sample], sample, 1))
