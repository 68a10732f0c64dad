"""Updates of a layer that another program stores as one, such as a fused query, key and value, and of its parts."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.engine.weights.updates import DIFFERENCE, DORA_SCALE, LOKR_1, MAGNITUDE, Difference, Kronecker, Update
from kinoloom.families.common.names import Names


def split(names: Names, native: str, update: Update, outputs: int) -> dict[str, Update]:
    """The update of each of our layers, from that of the `native` layer, with `outputs` rows, which holds them."""
    if isinstance(update, Kronecker) and not _splits_by_blocks(names, native, len(update.factors[LOKR_1]), outputs):
        scales = {name: each for name, each in update.factors.items() if name in (MAGNITUDE, DORA_SCALE)}
        update = Difference({DIFFERENCE: update.folded().product(), **scales})
    parts = {part: dict(update.factors) for part in names.diffusers(native)}
    for name in update.factors.keys() & {*update.by_row, MAGNITUDE, DORA_SCALE}:
        for part, rows in names.from_native([(native, update.factors[name])]):
            parts[part][name] = rows
    return {part: replace(update, factors=factors) for part, factors in parts.items()}


def fuse(names: Names, native: str, updates: Mapping[str, Update]) -> Update:
    """The update of a `native` layer, from those of some of its parts, which have one scale.

    Ranks add up. A LoKr's parts must share their second factor, and a DoRA must have every part.
    """
    first = next(iter(updates.values()))
    if len({each.method for each in updates.values()}) > 1:
        raise InputError(f"The parts of {native} have adapters of different methods; add --alone or --merge.")
    factors = dict(first.factors)

    def stacked(name: str) -> Tensor:
        absent = torch.zeros_like(first.factors[name])
        rows = ((part, updates[part].factors[name] if part in updates else absent) for part in names.diffusers(native))
        return dict(names.to_native(rows))[native]

    if isinstance(first, Kronecker):
        second = factors.keys() - {LOKR_1}
        if not all(each.factors[name].equal(factors[name]) for each in updates.values() for name in second):
            raise InputError(f"The LoKrs of the parts of {native} do not make one LoKr of that layer; add --merge.")
        factors[LOKR_1] = stacked(LOKR_1)
    else:
        for down, up in first.pairs:
            pairs = {part: (each.factors[down], each.factors[up]) for part, each in updates.items()}
            factors[down], factors[up] = names.pairs_to_native(pairs)[native]
    if first.rescales:
        factors[DORA_SCALE] = stacked(DORA_SCALE)
    return replace(first, factors=factors)


def _splits_by_blocks(names: Names, native: str, blocks: int, outputs: int) -> bool:
    """Whether each part of a layer takes whole blocks of its rows, when they are in `blocks` equal blocks."""
    size = outputs // blocks
    by_row = names.from_native([(native, torch.arange(outputs) // size)])
    by_block = names.from_native([(native, torch.arange(blocks))])
    return all(rows.equal(own.repeat_interleave(size)) for (_, rows), (_, own) in zip(by_row, by_block, strict=True))
