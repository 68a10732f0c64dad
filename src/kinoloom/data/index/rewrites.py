"""Finding the clips whose members a rewritten shard holds with other bytes.

An index's `content` knows a member only by its length and frames, so that its shard may move between stores.
"""

import numpy as np
import pyarrow as pa

from kinoloom.data.index.table import Index


def rewritten(then: Index, now: Index) -> list[str]:
    """The ids of the clips that have a member with other bytes `now`.

    A remote member that was not read has no checksum. It counts if its shard is in the same place with another ETag.
    """
    import pyarrow.compute as pc

    old, new = _members(then), _members(now)
    if old["digest"].equals(new["digest"]):
        return []
    pairs = old.join(new, ["id", "place"], join_type="inner", right_suffix=" now")

    def differs(name: str) -> pc.Expression:
        return pc.field(name) != pc.field(f"{name} now")

    known = (pc.field("checksum") != "") & (pc.field("checksum now") != "")
    changed = (known & differs("checksum")) | (~known & ~differs("location") & differs("digest"))
    return sorted(set(pairs.filter(changed)["id"].to_pylist()))


def _members(index: Index) -> pa.Table:
    """The streams that lie in shards: the `id` of the clip, the stream's `place` in it, and what tells its content."""
    import pyarrow.compute as pc

    rows, streams = index.items("streams")
    remote = streams["checksum"] if "checksum" in streams.column_names else ""  # the first release stored none
    members = {
        "id": index.table["id"].take(rows),
        "place": np.arange(len(rows)) - np.searchsorted(rows, rows),
        "location": streams["location"],
        "digest": streams["digest"],
        "checksum": pc.if_else(pc.match_substring(streams["location"], "://"), remote, streams["digest"]),
    }
    return pa.table(members).filter(pc.and_(pc.is_valid(streams["length"]), index.table["usable"].take(rows)))
