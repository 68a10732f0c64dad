"""A family's network, ready to train or to sample."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from kinoloom.core.errors import InputError
from kinoloom.engine.memory.quantization import SCHEMES, Quantization, QuantizedLinear
from kinoloom.engine.memory.swapping import Swapper, frozen_layers, swapped
from kinoloom.engine.parallel.apply import parallelize
from kinoloom.engine.parallel.world import World
from kinoloom.engine.weights.adapter import add_adapter, initial_adapter, run_beside
from kinoloom.engine.weights.deltas import DOWN, UP, WeightDelta, stack
from kinoloom.engine.weights.loading import allocate, empty_network, fill, load_into, named_linears, named_weights
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.base import Family
from kinoloom.families.common.modules import matched
from kinoloom.families.network import Network
from kinoloom.io.tensors.quantized import Quantized, Scheme

if TYPE_CHECKING:
    from kinoloom.engine.training.settings import TrainSettings


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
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
    """The network with no storage yet, and with all frozen that is not to be trained.

    `stored` gives the weights that come quantized. By default it is read from the files, if they are here already.
    """
    network = empty_network(family)
    for module in network.frozen_modules(tasks):
        module.requires_grad_(False)
    if lora:
        add_adapter(network, lora)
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
    """The network with no storage yet, and all frozen."""
    network = empty_network(family).requires_grad_(False)
    _narrow_frozen(network, family, dtype, quantization, stored)
    return network.eval()


def load(
    network: Network,
    family: Family,
    layers: Sequence[WeightDelta],
    device: torch.device,
    swap: int = 0,
    scratch: Path | None = None,
    *,
    merge: bool = True,
) -> str:
    """Give a network storage and fill all but the adapter that it trains. Returns the base weights' fingerprint.

    The frozen weights of `swap` blocks stay off the device; `scratch` is a folder for any that the host cannot hold.
    Adapters among `layers` run beside a weight that keeps its file's codes, and without `merge`, beside every weight.
    """
    linears = named_linears(network)
    quantized = {name: layer for name, layer in linears.items() if isinstance(layer, QuantizedLinear)}
    shapes: dict[str, Tensor] = {name: x for name, x in named_weights(network).items() if not name.endswith((DOWN, UP))}
    shapes |= {name: torch.empty(x.out_features, x.in_features, device="meta") for name, x in quantized.items()}
    unmerged = {name for name, layer in quantized.items() if layer.as_stored} if merge else set(linears)
    _adapt_beside({name: linears[name] for name in unmerged}, layers, device)

    swapper = Swapper(swapped(network.blocks(), swap), device, scratch)
    allocate(network, device)
    weights, hashes = named_weights(network), list[bytes]()
    tensors = stack(_sampled(family.weights(), hashes), layers, unmerged)
    for name, tensor in matched(shapes, tensors, family.settings.path or family.settings.family):
        if name in quantized:
            tensor = quantized[name].take(tensor, device)
        if linears.get(name) in swapper:
            swapper.keep(linears[name], tensor)
        else:
            fill(weights[name], tensor)
    swapper.start()
    return _joined(hashes)


def base_fingerprint(family: Family) -> str:
    """What `load` returns, without loading anything."""
    hashes: list[bytes] = []
    deque(_sampled(family.weights(), hashes), maxlen=0)
    return _joined(hashes)


def start_adapter(network: Network, lora: LoraSettings, seed: int, start: WeightDelta | None) -> None:
    adapter = {name: weight for name, weight in named_weights(network).items() if name.endswith((DOWN, UP))}
    load_into(adapter, initial_adapter(adapter, lora, seed, start), "The adapter")


def for_inference(
    family: Family,
    layers: Sequence[WeightDelta],
    world: World,
    dtype: torch.dtype,
    settings: "TrainSettings",
    scratch: Path | None = None,
) -> Network:
    """A whole copy on each rank, quantized and swapped as in training, so the GPU that trained it can run it."""
    settings.check_quantization()
    network = inference_network(family, dtype, quantization=settings.quantization, stored=_kept(family, layers))
    network.sequence = world.sequence
    load(network, family, layers, world.device, settings.swap_blocks, scratch, merge=False)
    return network


def for_training(
    family: Family,
    tasks: Collection[str],
    lora: LoraSettings | None,
    world: World,
    dtype: torch.dtype,
    settings: "TrainSettings",
    layers: Sequence[WeightDelta] = (),
) -> Network:
    """The network with no storage yet, checkpointed and sharded, ready to `load` with `layers`."""
    stored = _kept(family, layers)
    network = trainable_network(family, tasks, lora, dtype, quantization=settings.quantization, stored=stored)
    check_savings(network, settings)
    parallelize(network, world, dtype, settings.checkpointing, compile=settings.compile)
    return network


def check_savings(network: Network, settings: "TrainSettings") -> None:
    if (settings.quantization or settings.swap_blocks) and not has_frozen_blocks(network):
        raise InputError(
            "train.fp8, train.nf4 and train.swap_blocks act on frozen weights, but this run trains the model's own; "
            "leave them out, or add a [lora] table."
        )


def has_frozen_blocks(network: Network) -> bool:
    """Whether some block's own weights are all frozen, as under an adapter or beside a control branch."""
    own = ([each for name, each in block.named_parameters() if ".lora_" not in name] for block in network.blocks())
    return any(not any(weight.requires_grad for weight in weights) for weights in own)


@lru_cache(maxsize=2)
def stored_schemes(family: Family) -> dict[str, Scheme]:
    """The weights that the family's files hold quantized. Only the files' headers are read."""
    return {name: tensor.scheme for name, tensor in family.weights() if isinstance(tensor, Quantized)}


def _kept(family: Family, layers: Sequence[WeightDelta]) -> dict[str, Scheme]:
    """The `stored_schemes` of the weights that no trained layer replaces."""
    return {name: x for name, x in stored_schemes(family).items() if not any(name in each.tensors for each in layers)}


def _narrow_frozen(
    network: Network,
    family: Family,
    dtype: torch.dtype,
    quantization: Quantization | None,
    stored: Mapping[str, Scheme] | None,
) -> None:
    """Frozen linear layers in the blocks are kept quantized, or in the type that autocast would give them anyway."""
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


def _adapt_beside(linears: Mapping[str, nn.Linear], layers: Sequence[WeightDelta], device: torch.device) -> None:
    for name, linear in linears.items():
        dtype = linear.compute_dtype if isinstance(linear, QuantizedLinear) else linear.weight.dtype
        for layer in reversed(layers):
            if name in layer.tensors:  # it was trained with the adapters below merged in
                break
            if layer.adapts(name):
                down, up = layer.pair(name)
                run_beside(linear, down.to(device, dtype), (up * layer.scale).to(device, dtype))


def _joined(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:32]


def _sampled(tensors: Iterable[tuple[str, Tensor]], hashes: list[bytes]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on, hashing the start of each: enough to tell two models apart without reading them whole."""
    for name, tensor in tensors:
        start = tensor[:1].flatten()[:256] if tensor.ndim > 1 else tensor.flatten()[:256]
        hashes.append(hashlib.sha256(name.encode() + start.float().numpy().tobytes()).digest())
        yield name, tensor
