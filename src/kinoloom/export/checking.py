"""Comparing an export with the trained model, tensor by tensor and by what the two predict."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from kinoloom.errors import KinoloomError
from kinoloom.export.adapters import read_adapter
from kinoloom.export.pairs import pairs_of
from kinoloom.families.base import Family
from kinoloom.families.common.files import read_tensors
from kinoloom.families.common.names import Named
from kinoloom.families.formats import Piece, formats_of
from kinoloom.weights.building import load
from kinoloom.weights.layers import Layer
from kinoloom.weights.loading import empty_network, named_weights, pour

TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""Of a prediction's relative error. Rounding adds up through a deep network, so tensors are held to much less."""

_CPU = torch.device("cpu")


class Check:
    """One network, which holds the trained weights and then the exported ones."""

    def __init__(self, family: Family, layers: Sequence[Layer], stored: torch.dtype) -> None:
        self.family, self.stored = family, stored
        self.network = empty_network(family).requires_grad_(False).eval()
        # A model that would crowd the host in float32 is compared in the precision that it runs in.
        size = sum(weight.nbytes for weight in self.network.parameters())
        self.dtype = torch.float32 if size < _memory_bytes() / 2 else torch.bfloat16
        for weight in (weight for block in self.network.blocks() for weight in block.parameters() if weight.ndim == 2):
            weight.data = weight.data.to(self.dtype)
        self.tolerance = max(TOLERANCES[stored], TOLERANCES[self.dtype])
        self.base = load(self.network, family, layers, _CPU)
        """The fingerprint of the family's own weights."""
        self._expected = self._predict()
        if not self._expected.isfinite().all():
            raise KinoloomError("The trained model's predictions are not finite; export an earlier --step.")

    def adapter(self, path: Path, trained: Layer, below: Sequence[Layer]) -> float:
        """Each layer's update is compared through a few random vectors, as it is too large to multiply out."""
        found = read_adapter(path, self.family)
        read, pairs, generator = pairs_of(found), pairs_of(trained), torch.Generator().manual_seed(0)
        for name in sorted(pairs.keys() | read.keys()):
            if name not in pairs:
                raise self._mismatch(f"it adapts {name}, which was not trained")
            down, up = pairs[name]
            vectors = torch.randn(down.shape[1], 8, generator=generator)
            expected = trained.scale * up @ (down @ vectors)
            error = read[name][1] @ (read[name][0] @ vectors) - expected if name in read else expected
            if not error.norm() <= max(8 * torch.finfo(self.stored).eps, 1e-5) * expected.norm():
                raise self._mismatch(f"the update of {name} is not the trained one")
        load(self.network, self.family, [*below, found], _CPU)
        return self._difference()

    def weights(self, files: Mapping[Path, Sequence[Piece]]) -> float:
        for path, pieces in files.items():
            unread = {name for name, _ in read_tensors(path)}
            for piece in pieces:
                weights = named_weights(self.network.get_submodule(piece.module))
                wanted = {piece.prefix + piece.names.native(name) for name in weights}
                stored = ((name[len(piece.prefix) :], each) for name, each in read_tensors(path) if name in wanted)
                pour(weights, self._compared(piece.names.from_native(stored), weights), f"The exported {piece.module}")
                unread -= wanted
            if unread:
                raise self._mismatch(f"its {min(unread)} has no place in the model")
        return self._difference()

    def _compared(self, tensors: Iterable[Named], weights: Mapping[str, Tensor]) -> Iterator[Named]:
        """Pass tensors on, each of which may differ from its weight by rounding alone. `pour` checks the rest."""
        stored = torch.finfo(self.stored)
        for name, tensor in tensors:
            if (weight := weights.get(name)) is not None and weight.shape == tensor.shape:
                share = 2 * max(stored.eps, torch.finfo(weight.dtype).eps)
                if not torch.allclose(tensor.float(), weight.float(), share, stored.eps * stored.tiny):
                    raise self._mismatch(f"its {name} is not the trained one")
            yield name, tensor

    def _difference(self) -> float:
        error = (self._predict() - self._expected).norm()
        difference = float(error / self._expected.norm()) if error else 0.0
        if not difference <= self.tolerance:
            raise self._mismatch(f"its predictions differ by {difference:.1e}, where {self.tolerance:.0e} is allowed")
        return difference

    @torch.no_grad()
    def _predict(self) -> Tensor:
        """For a tiny random video, in the middle of each expert's range."""
        family, generator = self.family, torch.Generator().manual_seed(0)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator)

        formats = formats_of(family)
        noisy = noise(1, 1, family.channels, 2, formats.probe_side, formats.probe_side)
        contexts = [formats.probe(self.network, noisy[0], noise)]
        with torch.autocast("cpu", torch.bfloat16, enabled=self.dtype != torch.float32):
            sigmas = (torch.tensor([sum(ends) / 2]) for ends in family.experts)
            return torch.cat([self.network(noisy, sigma, contexts).float() for sigma in sigmas])

    def _mismatch(self, fault: str) -> KinoloomError:
        remedy = "please report this" if self.stored == torch.float32 else "use --dtype float32"
        return KinoloomError(f"The export was read back, and {fault}. Nothing was written; {remedy}.")


def _memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
