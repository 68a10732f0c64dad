"""Refusing ranks that differ in what all must share, as they would otherwise train together and say nothing."""

import json
import platform
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.core.source import source_digest

Facts = Mapping[str, Any]
"""Plain values, each under the name that a message gives it."""

_PACKAGES = ("kinoloom", "torch", "diffusers", "transformers", "peft", "numpy", "av", "pillow", "pyarrow")
"""Those that decide what a rank decodes, draws or computes."""
_SHOWN = 8


def versions() -> Facts:
    found = {"Python": ".".join(platform.python_version_tuple()[:2])} | {name: version(name) for name in _PACKAGES}
    return {f"the version of {name}": each for name, each in found.items()} | {"Kinoloom's code": source_digest()}


def check_agreement(gather: Callable[[Facts], list[Facts]], own: Facts) -> None:
    """Raise `InputError` on every rank unless all have the same facts."""
    if lines := differences(gather(own)):
        more = [f"and {len(lines) - _SHOWN:,} more"] if len(lines) > _SHOWN else []
        shown = "\n  ".join([*lines[:_SHOWN], *more])
        raise InputError(
            f"The ranks differ:\n  {shown}\nGive every node the same recipe, overrides, files and installed packages."
        )


def differences(by_rank: Sequence[Facts]) -> list[str]:
    """A line for each fact that differs, such as `seed: 1 on ranks 0-7; 2 on ranks 8-15`."""
    lines = []
    for name in {name: None for facts in by_rank for name in facts}:
        holders = defaultdict(list)
        for rank, facts in enumerate(by_rank):
            holders[json.dumps(facts[name], ensure_ascii=False) if name in facts else "not set"].append(rank)
        if len(holders) > 1:
            lines.append(f"{name}: " + "; ".join(f"{value} on {named_ranks(each)}" for value, each in holders.items()))
    return lines


def named_ranks(ranks: Sequence[int]) -> str:
    """Rising ranks as a message names them: `rank 3`, or `ranks 0-2, 5`."""
    starts, ends = ([rank for rank in ranks if rank + step not in ranks] for step in (-1, 1))
    spans = (f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(spans)}"
