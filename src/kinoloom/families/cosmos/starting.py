"""The starting weights: those that are stored, and for what a checkpoint lacks, ones that leave its results alone."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kinoloom.core import rng
from kinoloom.families.common.modules import matched
from kinoloom.families.common.names import Named
from kinoloom.families.cosmos.checkpoints import CAMERAS, PATCHES, StoredWeights
from kinoloom.families.cosmos.names import SHARED
from kinoloom.families.cosmos.network import CosmosNetwork


def starting_weights(
    network: CosmosNetwork, base: StoredWeights, branches: Mapping[str, StoredWeights | None]
) -> Iterator[Named]:
    """The network's starting weights. `branches` are by their module's name, and None for a fresh one."""
    transformer = network.transformer
    added = transformer.view_embeddings.embedding_dim if network.cameras else 0
    tensors = _widened(base.tensors(), transformer, added)
    if network.cameras and CAMERAS not in base.shapes:
        cameras = rng.generator("cosmos", "cameras").standard_normal((network.cameras, added), np.float32)
        tensors = chain(tensors, [(CAMERAS, torch.from_numpy(cameras))])
    for name, tensor in matched(transformer.state_dict(), tensors, base.path, base.stored_as):
        yield f"transformer.{name}", tensor
    for prefix, part in branches.items():
        branch = network.get_submodule(prefix)
        if part is None:
            tensors = _fresh(branch, base)
        else:
            tensors = matched(branch.state_dict(), _widened(_own(part, base), branch, added), part.path, part.stored_as)
        yield from ((f"{prefix}.{name}", tensor) for name, tensor in tensors)


def _widened(tensors: Iterable[Named], module: Any, channels: int) -> Iterator[Named]:
    """The patch embedding, with zeros for the cameras' input channels if the checkpoint is of one view."""
    embedder = module.patch_embed
    columns = channels * int(np.prod(embedder.patch_size))
    for name, tensor in tensors:
        narrow = name == PATCHES and tensor.shape[-1] + columns == embedder.proj.in_features
        yield name, F.pad(tensor, (0, columns)) if narrow else tensor


def _own(branch: StoredWeights, base: StoredWeights) -> Iterator[Named]:
    """A branch's tensors without its copies of the base's embedders."""
    originals = {name: tensor for name, tensor in base.tensors() if name.partition(".")[0] in SHARED.values()}
    differing = []
    for name, tensor in branch.tensors():
        module, _, rest = name.partition(".")
        if module not in SHARED:
            yield name, tensor
        elif not _alike(tensor, originals.get(f"{SHARED[module]}.{rest}")):
            differing.append(name)
    if differing:
        warnings.warn(
            f"{branch.path} was made for another base: its {differing[0]} differs from that of {base.path}, "
            "which is used in its place.",
            stacklevel=1,
        )


def _alike(copy: Tensor, original: Tensor | None) -> bool:
    """Whether two tensors are equal up to the rounding of a narrower type. The first rows are enough to tell."""
    if original is None or copy.shape != original.shape:
        return False
    return torch.allclose(copy[:8].float(), original[:8].float(), rtol=0.01, atol=1e-6)


def _fresh(branch: Any, base: StoredWeights) -> Iterator[Named]:
    """A new branch: the base's first blocks between zero projections, reading the control as the base reads its
    latents.
    """
    needed = {name: weight.shape for name, weight in branch.state_dict().items()}
    latent_columns = base.shapes["proj_out.weight"][0]
    for name, tensor in base.tensors():
        own = name.replace("transformer_blocks.", "control_blocks.")
        if shape := needed.pop(own, None):
            yield own, F.pad(tensor[:, :latent_columns], (0, shape[1] - latent_columns)) if own == PATCHES else tensor
    yield from ((name, torch.zeros(shape)) for name, shape in needed.items())
