"""Tensor names in a model's native checkpoints and in diffusers, and the way from each to the other."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Named = tuple[str, "Tensor"]
Pair = tuple["Tensor", "Tensor"]
"""A LoRA's `down` [rank, in] and `up` [out, rank]. It adds `up @ down` to its layer's weight."""


@dataclass(frozen=True)
class Names:
    """Renames whole modules, in which `#` stands for an index. A name that no row covers is the same in both.

    No native row matches a name of diffusers', so reading such a checkpoint as a native one leaves it as it is.
    """

    rows: Mapping[str, tuple[str, ...]]
    """Each native module, and the diffusers modules whose outputs it holds, one after another."""
    swapped: tuple[str, ...] = ()
    """Native modules whose two halves of outputs are in the other order in diffusers."""
    variants: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """More rows, which are read but never written."""

    def diffusers(self, name: str) -> tuple[str, ...]:
        """The names in diffusers of a native module or tensor."""
        for native, parts in (*self.rows.items(), *self.variants.items()):
            if match := _match(native, name):
                return tuple(_rename(match, part) for part in parts)
        return (name,)

    def native(self, name: str) -> str:
        """The native module or tensor that holds one of diffusers'."""
        for native, parts in self.rows.items():
            for part in parts:
                if match := _match(part, name):
                    return _rename(match, native)
        return name

    def used_by(self, stored: Iterable[str]) -> Callable[[str], str]:
        """A function from diffusers' names to those of a checkpoint that has these names."""
        return self.native if any(self.diffusers(name) != (name,) for name in stored) else str

    def from_native(self, tensors: Iterable[Named]) -> Iterator[Named]:
        for name, tensor in tensors:
            parts, whole = self.diffusers(name), self._swap(name, tensor)
            yield from zip(parts, whole.tensor_split(len(parts)) if len(parts) > 1 else [whole], strict=True)

    def to_native(self, tensors: Iterable[Named]) -> Iterator[Named]:
        """Rename and fuse diffusers' tensors into native ones. Only the parts of a fused tensor are held in memory."""
        import torch

        waiting: dict[str, Tensor] = {}
        for name, tensor in tensors:
            waiting[name] = tensor
            native = self.native(name)
            parts = self.diffusers(native)
            if all(part in waiting for part in parts):
                held = [waiting.pop(part) for part in parts]
                yield native, self._swap(native, torch.cat(held) if len(held) > 1 else tensor)
        if waiting:
            raise ValueError(f"{', '.join(waiting)} cannot be fused without the other parts")

    def pairs_to_native(self, pairs: Mapping[str, Pair]) -> dict[str, Pair]:
        """Rename LoRA pairs from diffusers' modules to native ones.

        A fused layer's rank is the sum of its parts', so fold alpha / rank into `up` first.
        """
        import torch

        groups: dict[str, dict[str, Pair]] = defaultdict(dict)
        for name, pair in pairs.items():
            groups[self.native(name)][name] = pair
        fused = {}
        for native, group in groups.items():
            down, up = next(iter(group.values()))
            absent = down[:0], up[:, :0]  # of rank zero, for a part without an adapter
            downs, ups = zip(*(group.get(part, absent) for part in self.diffusers(native)), strict=True)
            fused[native] = torch.cat(downs), self._swap(native, torch.block_diag(*ups))
        return fused

    def _swap(self, native: str, tensor: "Tensor") -> "Tensor":
        return tensor.roll(len(tensor) // 2, 0) if any(_match(module, native) for module in self.swapped) else tensor


SAME = Names({})
"""The mapping for a model whose tensors have the same names everywhere."""


def _match(module: str, name: str) -> re.Match[str] | None:
    return re.match(module.replace(".", r"\.").replace("#", r"(\d+)") + r"(?=\.|$)", name)


def _rename(match: re.Match[str], module: str) -> str:
    return module.replace("#", "{}").format(*match.groups()) + match.string[match.end() :]


def under(native: str, diffusers: str, rows: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Rows below a pair of prefixes. Spaces separate the parts of a fused module."""
    return {native + name: tuple(diffusers + part for part in parts.split()) for name, parts in rows.items()}


def some(names: Sequence[str]) -> str:
    """The first few names, joined for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
