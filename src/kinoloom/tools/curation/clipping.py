"""All of curation that needs no model: from footage to rows that are cut, scored and free of copies."""

from collections.abc import Sequence
from dataclasses import replace
from tempfile import TemporaryFile

from kinoloom.tools.curation.duplicates.choosing import find_matches, without_copies
from kinoloom.tools.curation.duplicates.spool import Spool
from kinoloom.tools.curation.measuring import measure, tracks_of
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.shots import CutOptions, Cutter, Shot
from kinoloom.tools.curation.store import Store


def clip_rows(footage: Sequence[Row], options: CutOptions, store: Store) -> list[Row]:
    """Rows that cover all of some footage, in its order. One video's tracks are in memory at a time."""
    faults = measure([row for row in footage if not row.rejected], store)
    store.folder.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=store.folder) as file:  # not the system's folder, which may be in memory
        spool, shots = Spool(file), list[Shot]()
        for row in footage:
            if fault := faults.get(row.key):
                row = replace(row, stream=replace(row.stream, fault=fault.message)).reject(fault.kind, fault.message)
            if row.rejected:
                shots.append(Shot(row, range(0), (row,)))
                continue
            tracks = tracks_of(row, store)
            for shot in Cutter(row, tracks, options).shots():
                if not shot.rows[0].rejected:
                    spool.add(len(shots), tracks[shot.frames.start : shot.frames.stop])
                shots.append(shot)
        return without_copies(shots, list(find_matches(spool)))
