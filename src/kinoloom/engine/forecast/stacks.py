"""The memory that stacked adapters add to a denoising step. Their files stay mapped, and are copied by the layer."""

import torch

from kinoloom.engine.forecast.peak import CONVERTING_BYTES
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.weights.loading import named_linears
from kinoloom.engine.weights.stacking import Stack
from kinoloom.engine.weights.updates import LowRank
from kinoloom.families.network import Network

_FOLDING_BYTES = 12
"""The bytes for each element of a layer's factors: as stored, scaled in float32, and in the compute type."""


def stack_bytes(stack: Stack, network: Network, video: Workload, dtype: torch.dtype, sequence: int = 1) -> int:
    """The originals of the weights that are changed in place, and the working memory of the costliest layer."""
    linears = named_linears(network)
    in_blocks = {module for block in network.blocks() for module in block.modules()}
    # A run's own adapter on every layer makes two copies of its output, which the trace has counted already.
    counted = 2 if video.lora and isinstance(video.lora.targets, str) else 0
    kept, working = 0, 0
    for name, update in stack:
        elements = sum(each.numel() for each in update.factors.values())
        if not (layer := linears.get(name)):
            kept += 4 * elements
            continue
        is_dense = update.rescales or not isinstance(update, LowRank)
        matrices = is_dense * CONVERTING_BYTES * layer.in_features * layer.out_features
        output = (layer in in_blocks) * video.tokens // sequence * layer.out_features * dtype.itemsize
        kept += update.rescales * 8 * layer.out_features
        working = max(working, _FOLDING_BYTES * elements + matrices + (2 + update.rescales - counted) * output)
    return kept + working
