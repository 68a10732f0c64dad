"""Which sample each member of a tar belongs to, and under what field."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from kinoloom.data.formats.cosmos.members import MEDIA

_TEXT = {"txt", "json"}

Place = tuple[str, str]
"""A sample's id and a field."""


def is_data(name: str) -> bool:
    """Whether a member belongs to a sample. Metadata, hidden files and files with no extension do not."""
    first, base = name.partition("/")[0], name.rpartition("/")[2]
    meta = first.startswith("__") and (first.endswith("__") or first == "__MACOSX")
    return not meta and "." in base and not base.startswith(".")


def keyed_place(name: str, key: str) -> Place:
    """A member's sample id and field in the tar of one key, where all before the extension is the id."""
    stem, _, extension = name.rpartition(".")
    return stem.replace(".", "-"), f"{key.replace('/', '_')}.{extension}".lower()


def plain_places(names: Sequence[str], known: Collection[str]) -> list[Place]:
    """Each member's sample id and field in a plain tar.

    WebDataset ends the id at the first dot, which makes one sample of `take 2.0.mp4` and `take 2.1.mp4`. Here a dot
    ends the id only before a `known` key, or where the member is plainly an extra of a shorter-named one:

        take 2.0.mp4                -> ("take 2.0", "mp4")
        a.source.mp4                -> ("a", "source.mp4"), as `source` is known
        a.thumb.jpg, beside a.mp4   -> ("a", "thumb.jpg")
    """
    places = [_split(name, known) for name in names]
    fields = defaultdict(set)
    for sample, field in places:
        fields[sample].add(field)

    def settle(sample: str, field: str) -> Place:
        head, extra = sample, field
        while "." in head.rpartition("/")[2] and not (fields[sample] & MEDIA and fields[sample] & _TEXT):
            head, _, part = head.rpartition(".")
            extra = f"{part.lower()}.{extra}"
            if head in fields:
                sample, field = head, extra
        return sample, field

    return [settle(*place) for place in places]


def _split(name: str, known: Collection[str]) -> Place:
    folder, slash, base = name.rpartition("/")
    parts = base.split(".")
    dot = next((place for place in range(1, len(parts)) if parts[place].lower() in known), len(parts) - 1)
    return folder + slash + ".".join(parts[:dot]), ".".join(parts[dot:]).lower()
