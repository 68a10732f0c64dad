"""Building and loading a family's network, for training or for sampling."""

import gc
import hashlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from kinoloom.core.errors import InputError
from kinoloom.engine.memory.quantization import SCHEMES, Quantization, QuantizedLinear, multiply_in_fp8
from kinoloom.engine.memory.swapping import Swapper, frozen_layers, swapped
from kinoloom.engine.parallel.apply import parallelize, shard
from kinoloom.engine.parallel.world import World
from kinoloom.engine.weights.adapter import (
    add_adapter,
    for_every_expert,
    initial_adapter,
    initial_magnitudes,
    tied_weights,
)
from kinoloom.engine.weights.beside import run_beside
from kinoloom.engine.weights.deltas import WeightDelta, stack
from kinoloom.engine.weights.fused_linears import fuse_linears
from kinoloom.engine.weights.loading import allocate, empty_network, fill, load_into, named_linears, named_weights
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.engine.weights.updates import split_factor
from kinoloom.families.base import Family
from kinoloom.families.common.modules import matched
from kinoloom.families.common.names import Named
from kinoloom.families.network import Network
from kinoloom.io.tensors.quantized import Quantized, Scheme

if TYPE_CHECKING:
    from kinoloom.engine.training.settings import TrainSettings


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype that `train.precision` names. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    if precision == "auto":
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return getattr(torch, precision)


def trainable_network(
    family: Family,
    tasks: Collection[str],
    lora: LoraSettings | None,
    dtype: torch.dtype,
    *,
    quantization: Quantization | None = None,
    stored: Mapping[str, Scheme] | None = None,
) -> Network:
    """The network on the meta device, with LoRA added and every weight frozen that will not be trained.

    `stored` names the weights that the files hold quantized. By default it is read from the files, if they are on disk.
    """
    network = empty_network(family)
    for module in network.frozen_modules(tasks):
        module.requires_grad_(False)
    if lora:
        add_adapter(network, lora)
        if lora.method == "lokr" and (dialect := family.export_formats().dialects.get("comfyui")):
            layers = WeightDelta(named_weights(network)).layers
            network.exported_together = family.export_formats().fused(dialect, layers)
        for module in network.modules():
            if hasattr(module, "cast_input_dtype_enabled"):  # peft would widen each input, for autocast to narrow again
                module.cast_input_dtype_enabled = False  # type: ignore[assignment]
    _narrow_frozen(network, family, dtype, quantization, stored)
    return network


def inference_network(
    family: Family,
    dtype: torch.dtype,
    *,
    quantization: Quantization | None = None,
    stored: Mapping[str, Scheme] | None = None,
) -> Network:
    """The network on the meta device, frozen and in eval mode."""
    network = empty_network(family).requires_grad_(False)
    _narrow_frozen(network, family, dtype, quantization, stored)
    return network.eval()


def load(
    network: Network,
    family: Family,
    deltas: Sequence[WeightDelta],
    device: torch.device,
    swap: int = 0,
    scratch: Path | None = None,
    *,
    merge: bool = True,
) -> str:
    """Allocate a network and load every weight but its trainable LoRA. Returns the base weights' fingerprint.

    The frozen weights of `swap` blocks stay off the GPU; `scratch` is a folder for any that host memory cannot hold.
    Adapters among `deltas` are merged, except into weights that their file holds quantized, or into an expert that
    does not learn. With `merge` off, none is merged. An unmerged adapter runs beside its layer.
    """
    linears, deltas = named_linears(network), [each.without_parts(family.export_formats().absent) for each in deltas]
    quantized = {name: layer for name, layer in linears.items() if isinstance(layer, QuantizedLinear)}
    shapes: dict[str, Tensor] = {name: x for name, x in named_weights(network).items() if not split_factor(name)}
    shapes |= {name: torch.empty(x.out_features, x.in_features, device="meta") for name, x in quantized.items()}
    unmerged = {name for name, layer in quantized.items() if layer.as_stored} if merge else set(linears)
    experts = _resting_experts(network) if merge else []
    resting = {name for name in linears if name.partition(".")[0] in experts}
    _attach_unmerged({name: linears[name] for name in unmerged - resting}, deltas, device)
    _attach_unmerged({name: linears[name] for name in resting}, deltas, None)  # only previews run them

    swapper = Swapper(swapped(network.blocks(), swap), device, scratch)
    allocate(network, device)
    weights, hashes = named_weights(network), list[bytes]()
    tensors = stack(_hashing(family.weights(), hashes), deltas, unmerged | resting)
    for name, tensor in matched(shapes, tensors, family.settings.path or family.settings.family):
        if name in quantized:
            tensor = quantized[name].take(tensor, device)
        if linears.get(name) in swapper:
            swapper.keep(linears[name], tensor)
        else:
            fill(weights[name], tensor)
    swapper.start()
    return _fingerprint(hashes)


def base_fingerprint(family: Family) -> str:
    """The base weights' fingerprint, as `load` returns it, without building a network."""
    hashes: list[bytes] = []
    deque(_hashing(family.weights(), hashes), maxlen=0)
    return _fingerprint(hashes)


def start_adapter(
    network: Network, lora: LoraSettings, seed: int, start: WeightDelta | None, base: Iterable[Named] = ()
) -> None:
    """Initialize the network's trainable adapter: from `start`, or else so that its update is zero.

    Only a DoRA reads `base`, the weights under it.
    """
    adapter = {name: weight for name, weight in named_weights(network).items() if split_factor(name)}
    start = start and for_every_expert(start, network.shared_layers)
    values = initial_adapter(adapter, lora, seed, start, tied_weights(network, adapter))
    magnitudes = initial_magnitudes(adapter, base, start) if lora.method == "dora" else ()
    load_into(adapter, chain(values, magnitudes), "The adapter")


def for_inference(
    family: Family,
    deltas: Sequence[WeightDelta],
    world: World,
    dtype: torch.dtype,
    settings: "TrainSettings",
    scratch: Path | None = None,
) -> Network:
    """A loaded network, quantized and swapped as in training, so the GPU that trained it can run it.

    Where the `world` shares weights, it is sharded in place of being swapped.
    """
    settings.check_quantization()
    network = inference_network(
        family, dtype, quantization=settings.quantization, stored=_stored_schemes_under(family, deltas)
    )
    network.sequence = world.sequence
    if sharded := world.shard_size > 1:
        gc.collect()  # FSDP's cycles would keep an earlier checkpoint's network on the GPU
        shard(network, world)
    load(network, family, deltas, world.device, 0 if sharded else settings.swap_blocks, scratch, merge=False)
    return network


def for_training(
    family: Family,
    tasks: Collection[str],
    lora: LoraSettings | None,
    world: World,
    dtype: torch.dtype,
    settings: "TrainSettings",
    deltas: Sequence[WeightDelta] = (),
) -> Network:
    """The network on the meta device, with activation checkpointing and FSDP, ready to `load` with `deltas`."""
    stored = _stored_schemes_under(family, deltas)
    network = trainable_network(family, tasks, lora, dtype, quantization=settings.quantization, stored=stored)
    check_savings(network, settings)
    if settings.fp8_products:
        multiply_in_fp8(network, world.device)
    if settings.fuse:
        fuse_linears(network)
    parallelize(network, world, dtype, settings.level, faster_blocks=settings.faster_blocks, compile=settings.compile)
    return network


def check_savings(network: Network, settings: "TrainSettings") -> None:
    """Refuse quantization and block swapping where no block is frozen, as they would save nothing."""
    if (settings.quantization or settings.swap_blocks) and not has_frozen_blocks(network):
        raise InputError(
            "train.fp8, train.nf4 and train.swap_blocks act on frozen weights, but this run trains the model's own; "
            "leave them out, or add a [lora] table."
        )


def has_frozen_blocks(network: Network) -> bool:
    """Whether some block's own weights are all frozen, as under an adapter or beside a control branch."""
    own = (
        [each for name, each in named_weights(block).items() if not split_factor(name)] for block in network.blocks()
    )
    return any(not any(weight.requires_grad for weight in weights) for weights in own)


@lru_cache(maxsize=2)
def stored_schemes(family: Family) -> dict[str, Scheme]:
    """The weights that the family's files hold quantized. Only the files' headers are read."""
    return {name: tensor.scheme for name, tensor in family.weights() if isinstance(tensor, Quantized)}


def _stored_schemes_under(family: Family, deltas: Sequence[WeightDelta]) -> dict[str, Scheme]:
    """The `stored_schemes` of the weights that no delta replaces."""
    return {name: x for name, x in stored_schemes(family).items() if not any(name in each.tensors for each in deltas)}


def _narrow_frozen(
    network: Network,
    family: Family,
    dtype: torch.dtype,
    quantization: Quantization | None,
    stored: Mapping[str, Scheme] | None,
) -> None:
    """Quantize the blocks' frozen linear layers, or cast them to the dtype that autocast would give them anyway."""
    if stored is None:
        stored = stored_schemes(family) if family.weights_on_disk else {}
    frozen = {layer for block in network.blocks() for layer in frozen_layers(block)}
    for name, layer in named_linears(network).items():
        if layer in frozen:
            layer.to(dtype)
            if name in stored:
                QuantizedLinear.adopt(layer, stored[name], as_stored=True)
            elif quantization and layer.in_features % SCHEMES[quantization].block == 0:
                QuantizedLinear.adopt(layer, SCHEMES[quantization], as_stored=False)


def _resting_experts(network: Network) -> list[str]:
    """The experts that do not learn."""
    return [name for name in network.experts if not any(x.requires_grad for x in getattr(network, name).parameters())]


def _attach_unmerged(
    linears: Mapping[str, nn.Linear], deltas: Sequence[WeightDelta], device: torch.device | None
) -> None:
    for name, linear in linears.items():
        # A full weight was trained with the adapters before it merged in.
        first = max((place for place, delta in enumerate(deltas) if name in delta.tensors), default=0)
        for delta in deltas[first:]:
            if delta.adapts(name):
                run_beside(linear, delta.update(name), device)


def _fingerprint(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:32]


def _hashing(tensors: Iterable[tuple[str, Tensor]], hashes: list[bytes]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on, hashing the start of each: enough to tell two models apart without reading them whole."""
    for name, tensor in tensors:
        start = tensor[:1].flatten()[:256] if tensor.ndim > 1 else tensor.flatten()[:256]
        hashes.append(hashlib.sha256(name.encode() + start.float().numpy().tobytes()).digest())
        yield name, tensor
