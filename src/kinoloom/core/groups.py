"""Merging names into groups."""

from collections.abc import Iterable


def merged(links: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each name in some pairs, the least name that a chain of pairs leads to. Their order does not matter."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = name = parents[parents[name]]
        return name

    for pair in links:
        least, other = sorted(map(root, pair))
        parents[other] = least
    return {name: root(name) for name in list(parents)}
