"""`missing.py OUT REQUIREMENT...` lists in OUT what this interpreter lacks of the requirements and their own."""

import sys
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement


def missing(wanted, visited):
    if str(wanted) in visited:
        return
    visited.add(str(wanted))
    try:
        installed = distribution(wanted.name)
    except PackageNotFoundError:
        yield f"{wanted.name}{wanted.specifier}"
        return
    for need in map(Requirement, installed.requires or ()):
        if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
            yield from missing(need, visited)


if __name__ == "__main__":
    out, *requirements = sys.argv[1:]
    visited = set()
    Path(out).write_text("\n".join(line for each in requirements for line in missing(Requirement(each), visited)))
