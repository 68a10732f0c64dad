"""A manifest: one row for each clip."""

import json
from collections.abc import Iterator
from pathlib import Path

from kinoloom.data.clip import TARGET, Caption, Clip, Stream
from kinoloom.settings import locate


def list_manifest(path: Path) -> Iterator[Clip]:
    seen: dict[str, int] = {}
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            target = row.get("video") or row["image"]
            found = [(target, TARGET, "", None)]
            found += [(row[key], role, "", None) for key, role in _SINGLE.items() if row.get(key)]
            found += [(each, "reference", "", None) for each in row.get("references") or ()]
            found += [(each["image"], "key_frame", "", float(each["time"])) for each in row.get("key_frames") or ()]
            found += [(each, "control", name, None) for name, each in (row.get("controls") or {}).items()]
            streams = tuple(Stream(locate(at, path.parent), role, name, at_seconds=t) for at, role, name, t in found)
            name = str(row.get("id") or target)
            seen[name] = seen.get(name, 0) + 1
            name += f"#{seen[name]}" if seen[name] > 1 else ""
            yield Clip(name, streams, (Caption(row.get("caption") or ""),))
        except (ValueError, KeyError, TypeError, AttributeError):
            yield Clip(
                f"line {number}", fault="malformed row", reason=f"{path} line {number} is malformed; correct it."
            )


_SINGLE = {"source_video": "source", "control": "control", "mask": "mask", "first_frame": "first_frame"}
