"""Manifests in every format, against Python's csv and json and Arrow's reader of Parquet."""

import csv
import io
import json
from typing import get_args

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinoloom.data.formats.manifest.rows import list_manifest
from kinoloom.data.index.table import tabulate
from kinoloom.data.settings.source import Column
from tests.fuzz.mutation import changed, damaged
from tests.support import run_command

KEYS = [*get_args(Column), "caption_weights", "text", "weight", "time", "path", "control_path_1", "Video Path"]
ROW = {
    "video": "clips/b.mp4",
    "caption": [{"text": 'a "dog", at\nnight', "weight": 2.5}, {"text": "café", "weight": 1.0}],
    "start": 1.5,
    "end": "0:07.5",
    "references": ["r.png", "s.png"],
    "key_frames": [{"image": "k.png", "time": 2}],
    "controls": {"depth": "d.mp4"},
}
FIRST, LAST = {"video": "a.mp4", "caption": "first"}, {"video": "z.mp4", "caption": "last"}


def delimited(rows, delimiter):
    writer = csv.DictWriter(file := io.StringIO(), list({key: 0 for row in rows for key in row}), delimiter=delimiter)
    writer.writeheader()
    writer.writerows({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows)
    return file.getvalue().replace("\0", "").encode(errors="replace")


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


WRITERS = {
    "jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "json": lambda rows: json.dumps({"rows": rows}, indent=1).encode(),
    "csv": lambda rows: delimited(rows, ","),
    "tsv": lambda rows: delimited(rows, "\t"),
}


def read(suffix, data):
    """The clips, each of which the index can hold as it is."""
    clips = list_manifest(f"/set/m.{suffix}", {}, data=data)
    assert all(clip.id and clip.streams and bool(clip.fault) == bool(clip.reason) for clip in clips)
    assert tabulate(clips)["fault"].to_pylist() == [clip.fault for clip in clips]
    return clips


@pytest.mark.parametrize("suffix", WRITERS)
def test_text_manifests(fuzz, suffix):
    def case(chance):
        if chance.random() < 0.5:
            read(suffix, damaged(WRITERS[suffix]([FIRST, ROW, LAST]), chance))
            return
        row = changed(ROW, chance, KEYS)
        first, *middle, last = read(suffix, WRITERS[suffix]([FIRST, row, LAST]))
        assert [(each.id, each.captions[0].text) for each in (first, last)] == [("a.mp4", "first"), ("z.mp4", "last")]
        [clip] = middle
        for key, found in (("video", clip.target.location[5:]), ("start", clip.start)):
            assert clip.fault or row.get(key) != ROW[key] or found == ROW[key]

    fuzz(case)


def test_parquet_manifests(fuzz):
    def case(chance):
        if chance.random() < 0.5:
            data = parquet(pa.Table.from_pylist([ROW] * 3), compression=chance.choice(["none", "snappy", "zstd"]))
            read("parquet", damaged(data, chance))
            return
        try:
            data = parquet(pa.Table.from_pylist([changed(ROW, chance, KEYS)]))
        except (pa.ArrowException, OverflowError, UnicodeError):  # Parquet cannot hold that row
            return
        as_json = WRITERS["jsonl"](pq.read_table(pa.BufferReader(data), use_threads=False).to_pylist())
        found, expected = ([each.fault or each for each in read(*m)] for m in (("parquet", data), ("jsonl", as_json)))
        assert found == expected

    fuzz(case)


def test_a_footer_that_aborts_arrow_is_refused(tmp_path):
    data = parquet(pa.table({"video": ["a.mp4"]}), store_schema=False)
    required = data.replace(b"\x25\x02\x18\x05video", b"\x25\x00\x18\x05video")  # its statistics still count nulls
    (tmp_path / "m.parquet").write_bytes(required)
    done = run_command("scan", tmp_path / "m.parquet")
    assert done.returncode == 2
    assert "m.parquet is not a whole Parquet file" in done.stderr


def repeated(value, rows):
    return pa.DictionaryArray.from_arrays(pa.repeat(0, rows).cast(pa.int8()), [value])


def packed(**columns):
    return "parquet", parquet(pa.table(columns), compression="zstd", store_schema=False, write_statistics=False)


HEAD = b"video,caption\n"
BOMBS = {
    "nested lists": lambda: ("json", b"[" * 300_000),
    "nested objects": lambda: ("jsonl", b'{"video":' * 50_000),
    "digits": lambda: ("jsonl", b'{"video": "a.mp4", "start": ' + b"9" * 300_000 + b"}"),
    "spaces": lambda: ("json", b"{}" + b" " * 300_000 + b"x"),
    "nested cell": lambda: ("csv", HEAD + b"a.mp4," + b"[" * 100_000),
    "sums in a cell": lambda: ("csv", HEAD + b"a.mp4,[" + b"1+" * 60_000 + b"1]"),
    "open quotes": lambda: ("csv", HEAD + b'a","\n' * 20_001),
    "quotes": lambda: ("csv", HEAD + b'"a" ' * 30_000),
    "columns": lambda: (
        "csv",
        b"video," + b",".join(b"control_path_%d" % n + b"_" * k for n in range(9999) for k in range(4)) + b"\na",
    ),
    "short rows": lambda: ("csv", b"video," + b",".join(b"c%d" % n for n in range(20_000)) + b"\na" * 5_000),
    "folders": lambda: ("jsonl", b'{"video": "C:' + b"/a" * 100_000 + b'"}'),
    "one id": lambda: ("csv", b"video,id\n" + b"a.mp4,a\n" * 5_000),
    "rows": lambda: packed(video=repeated("a.mp4", 5_000_000)),
    "one caption in every row": lambda: packed(video=repeated("a.mp4", 20_000), caption=repeated("a" * 60_000, 20_000)),
    "long list": lambda: packed(
        video=["a.mp4"], references=pa.ListArray.from_arrays([0, 5 << 20], repeated("a", 5 << 20))
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs(refusal, name):
    suffix, data = BOMBS[name]()
    message = refusal(read, suffix, data)
    assert message is None or f"m.{suffix}" in message
