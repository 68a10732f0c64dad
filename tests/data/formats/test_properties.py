"""Whatever a file holds, a parser gives the right result or an `InputError`."""

import csv
import io
import json
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.data.formats.manifest.rows import list_manifest
from kinoloom.data.formats.manifest.tables import TABLE_SUFFIXES, read_table
from kinoloom.data.formats.musubi_config import DataSet, read_config
from kinoloom.data.index.table import Index
from kinoloom.data.settings.source import Column
from kinoloom.io.text import read_text

quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)

texts = st.text(" \n\t,;|\"'\\ab.é’犬🐕", max_size=12)
scalars = st.sampled_from(
    [
        None,
        True,
        0,
        -1,
        3,
        2.5,
        10**400,
        float("nan"),
        "",
        "a.png",
        "1:30",
        "\ud800",
        "\0",
        "[1",
        "['a']",
        "{1: 2}",
        "full",
    ]
)
keys = st.sampled_from(["text", "weight", "image", "time", "path", "\udc80"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=4)
pieces = [b"video", b"caption", b"a.mp4", b"\xff\xfe", b"\xe9", b"PAR1", *(bytes([b]) for b in b'\0\n\r\t,;:"{}[]\\ 1')]


@quick
@given(texts, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_text_comes_back_from_any_encoding(text, encoding):
    assert read_text(text.replace("\n", "\r\n").encode(encoding)) == text


@quick
@given(st.lists(texts, max_size=4), st.sampled_from(",;\t|"))
def test_cells_come_back_from_a_table_that_python_wrote(captions, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("video", "caption"), *(("a.mp4", each) for each in captions)])
    rows = read_table(file.getvalue().encode(), ("video", "caption").__contains__, "m.csv")
    assert [row.values["caption"] for row in rows] == [each.strip() for each in captions]


@quick
@given(st.lists(st.sampled_from(pieces), max_size=25).map(b"".join), st.sampled_from([b"", b"video,caption\n"]))
def test_any_bytes_give_clips_or_a_refusal(data, header):
    for suffix in TABLE_SUFFIXES:
        with suppress(InputError):
            clips = list_manifest(f"/set/m{suffix}", {}, data=header + data)
            assert all(clip.id and clip.streams and bool(clip.fault) == bool(clip.reason) for clip in clips)


@quick
@given(st.dictionaries(st.sampled_from([*Column.__args__, "caption_weights"]), values, max_size=2))
def test_any_values_give_a_row_that_can_be_stored_and_spare_the_next(tmp_path_factory, row):
    text = json.dumps({"video": "a.mp4", "caption": "x"} | row) + '\n{"video": "b.mp4", "caption": "next"}'
    clips = list_manifest("/set/m.jsonl", {}, data=text.encode())
    assert [each.text for each in clips[1].captions] == ["next"]
    assert list(Index.write(tmp_path_factory.getbasetemp() / "any.arrow", clips)) == clips


@quick
@given(st.dictionaries(st.sampled_from([*DataSet.model_fields, "fp_x", "other"]), values, max_size=2))
def test_any_values_give_a_usable_musubi_data_set_or_a_refusal(tmp_path_factory, table):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps({"datasets": [{"video_directory": "v"} | table]}))
    with suppress(InputError):
        found = read_config(path)[0].recipe_keys(Geometry())
        assert min(found["resolution"]) > 0
        assert all(frames % 4 == 1 for frames in found["frames"])
