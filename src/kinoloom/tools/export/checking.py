"""Reading an export back and comparing it with what was trained, one tensor at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from kinoloom.core.errors import KinoloomError
from kinoloom.core.tasks import AUDIO, VIDEO
from kinoloom.engine.weights.adapter_files import AdapterReader, distinct_updates
from kinoloom.engine.weights.deltas import WeightDelta, stack
from kinoloom.engine.weights.loading import allocate, empty_network, load_into, named_weights
from kinoloom.engine.weights.updates import Update
from kinoloom.families.base import Family
from kinoloom.families.common.files import read_tensors
from kinoloom.families.common.modules import matched
from kinoloom.families.common.names import Named
from kinoloom.families.formats import Dialect, Piece
from kinoloom.families.network import Network
from kinoloom.tools.export.adapters import Adapters

TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""The most relative error in a prediction. Rounding adds up in a deep network, so tensors are allowed much less."""

_CHUNK = 1 << 17
"""How many numbers are compared at once: few enough to stay in the CPU's cache."""
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Comparison:
    """The largest relative difference that a check found, and the most that it allows."""

    of: Literal["updates", "tensors", "predictions"]
    difference: float
    tolerance: float


class ExportChecker:
    """Compares an export with the trained weights, and raises `KinoloomError` on a mismatch.

    `stored` is the export's dtype.
    """

    def __init__(self, family: Family, stored: torch.dtype, dialect: Dialect) -> None:
        self.family, self.stored, self.dialect = family, stored, dialect

    def adapter(self, path: Path, trained: Adapters) -> Comparison:
        """Compare each layer's update with the sum of the trained ones. Only a DoRA reads the base model's weights.

        An update is as large as its layer, so both are applied to a few random vectors.
        """
        unread, generator = set(trained.layers), torch.Generator().manual_seed(0)
        worst, tolerance = 0.0, max(8 * torch.finfo(self.stored).eps, 1e-5)
        reader = AdapterReader(self.family)
        for _, name, update in distinct_updates(reader.read(path)):
            layer = name.removesuffix(".weight")
            # A fused layer is padded with zeros for its parts that did not train.
            if layer not in unread and update.factors[update.lead].any():
                raise self._mismatch(f"it adapts {layer}, which was not trained")
            unread.discard(layer)
            outputs, inputs = reader.shapes[name]
            vectors, expected = torch.randn(8, inputs, generator=generator), trained.trained(layer)
            weight = trained.weight(layer) if any(each.rescales for each in (update, *expected)) else None
            effects = (_effect(updates, vectors, outputs, weight) for updates in ([update], expected))
            for difference in map(_relative, *effects):
                if not difference <= tolerance:
                    raise self._mismatch(f"the update of {layer} is not the trained one")
                worst = max(worst, difference)
        if unread:
            raise self._mismatch(f"the update of {min(unread)} is not the trained one, but missing")
        return Comparison("updates", worst, tolerance)

    def tensors(self, files: Mapping[Path, Sequence[Piece]], trained: Callable[[Piece], Iterable[Named]]) -> Comparison:
        """Compare each exported tensor with the one that `trained` gives for its piece. Only rounding may differ."""
        worst, limits = 0.0, torch.finfo(self.stored)
        for piece, stored in self._read(files):
            for name, expected in trained(piece):
                for found, wanted in zip(_chunks(stored.pop(name)), _chunks(expected), strict=True):
                    # Below `tiny`, rounding no longer shrinks with the number.
                    difference = float((found - wanted).abs_().div_(wanted.abs().add_(limits.tiny / 2)).max())
                    if not difference <= 2 * limits.eps:
                        raise self._mismatch(f"its {name} is not the trained one")
                    worst = max(worst, difference)
        return Comparison("tensors", worst, 2 * limits.eps)

    @torch.no_grad()
    def predictions(self, files: Mapping[Path, Sequence[Piece]], deltas: Sequence[WeightDelta]) -> Comparison:
        """Compare one network's predictions with the trained weights loaded, and then with the exported ones."""
        network = empty_network(self.family).requires_grad_(False).eval()
        allocate(network, _CPU)
        load_into(named_weights(network), stack(self.family.weights(), deltas), "The trained model")
        predict = self._probe(network)
        if not (expected := predict()).isfinite().all():
            raise KinoloomError("The trained model's predictions are not finite; export an earlier --step.")
        for piece, stored in self._read(files):
            load_into(
                named_weights(network.get_submodule(piece.module)), stored.items(), f"The exported {piece.module}"
            )
        difference, tolerance = _relative(predict(), expected), TOLERANCES[self.stored]
        if not difference <= tolerance:
            raise self._mismatch(f"its predictions differ by {difference:.1e}, where {tolerance:.0e} is allowed")
        return Comparison("predictions", difference, tolerance)

    def _read(self, files: Mapping[Path, Sequence[Piece]]) -> Iterator[tuple[Piece, dict[str, Tensor]]]:
        """Each piece's tensors under our names, as views of the mapped file. They must fit it one to one."""
        network = empty_network(self.family)
        for path, pieces in files.items():
            stored = dict(read_tensors(path))
            unread = stored.keys() - self.dialect.companions().tensors.keys()
            for piece in pieces:
                weights = named_weights(network.get_submodule(piece.module))
                wanted = {piece.prefix + piece.names.native(name) for name in weights}
                own = ((name.removeprefix(piece.prefix), each) for name, each in stored.items() if name in wanted)
                yield piece, dict(matched(weights, piece.names.from_native(own), f"The exported {piece.module}"))
                unread -= wanted
            if unread:
                raise self._mismatch(f"its {min(unread)} has no place in the model")

    def _probe(self, network: Network) -> Callable[[], Tensor]:
        """A call of the network on a tiny random video, in the middle of each expert's range."""
        formats, generator = self.family.export_formats(), torch.Generator().manual_seed(0)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator)

        noisy = noise(1, 1, self.family.channels, 2, formats.probe_side, formats.probe_side)
        conditionings = [self.family.probe(network, noisy[0], noise)]
        sigmas = [torch.tensor([sum(ends) / 2]) for ends in self.family.experts]
        streams = {VIDEO: noisy}
        if audio := self.family.geometry.audio:
            streams[AUDIO] = noise(1, audio.latent_channels, 4)

        def predicted(sigma: Tensor) -> Iterable[Tensor]:
            return network.velocities(streams, dict.fromkeys(streams, sigma), conditionings).values()

        return lambda: torch.cat([each.flatten() for sigma in sigmas for each in predicted(sigma)])

    def _mismatch(self, fault: str) -> KinoloomError:
        remedy = "please report this" if self.stored == torch.float32 else "use --dtype float32"
        return KinoloomError(f"The export was read back, and {fault}. Nothing was written; {remedy}.")


def _effect(updates: Sequence[Update], vectors: Tensor, outputs: int, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """What updates add to a layer's outputs for `vectors`, and a DoRA's gain on each row of its `weight`."""
    added, gains = torch.zeros(len(vectors), outputs), torch.ones(outputs)
    for update in updates:
        change = update.folded().times(vectors)
        if weight is not None and update.rescales:
            gains, on_change = update.row_gains(weight)
            change *= on_change
        added += change
    return added, gains


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    return (chunk.float() for chunk in tensor.flatten().split(_CHUNK) if len(chunk))


def _relative(found: Tensor, expected: Tensor) -> float:
    error = (found - expected).norm()
    return float(error / expected.norm()) if error else 0.0
