"""Plain tars: their members, their samples and their faults."""

import bz2
import gzip
import io
import lzma
import os
import tarfile

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from kinoloom import read_video
from kinoloom.core.errors import InputError
from kinoloom.data.formats.shards.tar import Tar
from kinoloom.data.index.streams import open_stream
from kinoloom.io import storage
from tests.data.formats.shards.tars import archive, outcome, samples, scan, video, write
from tests.io.media.clips import numbers

quick = settings(max_examples=40, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
NAMES = st.text("abé猫 .-_", min_size=1, max_size=130).map("n{}".format)
CONTENTS = st.builds(bytes.__mul__, st.binary(max_size=3), st.sampled_from([1, 256, 512, 30_000]))
MEMBERS = st.lists(st.tuples(NAMES, CONTENTS), max_size=5)
FORMATS = st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])


def listed(folder, data):
    (folder / "a.tar").write_bytes(data)
    tar = Tar(str(folder / "a.tar"), storage.version(folder / "a.tar"))
    listing = tar.listing()
    return [(each.name, tar.read(each.offset, each.size)) for each in listing.members], listing.fault


@quick
@given(MEMBERS, MEMBERS, FORMATS)
def test_byte_ranges_hold_what_was_written(tmp_path, first, second, format):
    assert listed(tmp_path, archive(first, format)) == (first, "")
    assert listed(tmp_path, archive(first, format) + archive(second, format)) == (first + second, "")


@quick
@given(MEMBERS, FORMATS, st.floats(0, 1), st.booleans())
@example([("né", b"")], tarfile.PAX_FORMAT, 0.5, True)
def test_truncation_anywhere_is_reported_and_keeps_the_whole_members(tmp_path, members, format, share, aligned):
    data = archive(members, format)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        ends = [each.offset_data + each.size + -each.size % 512 for each in tar]
    size = int(share * max(ends, default=0))
    size -= size % 512 * aligned
    assert listed(tmp_path, data[:size]) == (members[: sum(end <= size for end in ends)], "truncated shard")


@quick
@given(MEMBERS, st.integers(0, 4000), st.binary(min_size=1, max_size=20))
def test_damage_never_gives_a_range_outside_the_file(tmp_path, members, place, noise):
    data = archive([("first", b"x"), *members])
    (tmp_path / "a.tar").write_bytes(data[: place + 8] + noise + data[place + 8 + len(noise) :])
    listing = Tar(str(tmp_path / "a.tar"), storage.version(tmp_path / "a.tar")).listing()
    assert all(each.offset + each.size <= len(data) for each in listing.members)
    assert listing.fault or len(listing.members) == len(members) + 1


def test_dots_in_names_do_not_merge_samples(tmp_path):
    members = [
        ("take 2.0.mp4", video(0)),
        ("take 2.0.txt", "zero"),
        ("take 2.1.mp4", video(10)),
        ("take 2.1.txt", "one"),
    ]
    index = scan(write(tmp_path / "a.tar", members), tmp_path)
    assert outcome(index) == [("take 2.0", "zero"), ("take 2.1", "one")]
    assert [numbers(read_video(open_stream(clip.target)))[0] for clip in index] == [0, 10]


def test_a_dot_before_a_known_key_or_an_extra_starts_a_field(tmp_path):
    members = [("v1.2/a.b.mp4", video()), ("v1.2/a.b.source.mp4", video(10)), ("v1.2/a.b.txt", "edit")]
    members += [*samples([1]), ("1.scores.json", "{}"), ("1.v2.mp4", video()), ("._1.mp4", "x"), ("LICENSE", "x")]
    index = scan(write(tmp_path / "a.tar", members), tmp_path)
    assert outcome(index) == [("v1.2/a.b", "edit"), ("1", "clip 1"), ("1.v2.mp4", "dotted name")]
    assert [stream.role for stream in index[0].streams] == ["target", "source"]


def test_members_need_not_be_together(tmp_path):
    members = sorted(samples([0, 1]), key=lambda member: member[0][-3:])
    assert outcome(scan(write(tmp_path / "a.tar", members), tmp_path)) == [("0", "clip 0"), ("1", "clip 1")]


@pytest.mark.parametrize(("members", "last"), [(4, []), (5, [("2", "missing member")])])
def test_truncation_between_members_is_reported(tmp_path, members, last):
    path = write(tmp_path / "cut.tar", samples(range(4)))
    with tarfile.open(path) as tar:
        os.truncate(path, tar.getmembers()[members].offset)
    index = scan(path, tmp_path)
    assert outcome(index) == [("0", "clip 0"), ("1", "clip 1"), *last, ("cut.tar", "truncated shard")]
    assert f"{path} is truncated" in index[len(index) - 1].reason


def test_a_sparse_member_is_reported_and_never_read_as_it_is_stored(tmp_path):
    hole = tarfile.TarInfo("hole.mp4")
    hole.pax_headers = {"GNU.sparse.map": "4096,0", "GNU.sparse.size": "4096"}
    assert listed(tmp_path, hole.tobuf() + archive([("a.txt", "a")])) == ([("a.txt", b"a")], "sparse member")


def test_a_bad_sample_is_rejected_alone(tmp_path):
    members = [("a.txt", "no video"), ("b.mp4", b"not a video"), ("b.txt", "b"), *samples([1, 2, 2])]
    members += [("c.mp4", video()), ("c.json", '{"caption": "\\ud800"}')]
    index = scan(write(tmp_path / "a.tar", members), tmp_path)
    assert outcome(index)[:4] == [
        ("a", "missing member"),
        ("b", "unreadable"),
        ("1", "clip 1"),
        ("2", "duplicate member"),
    ]
    assert f"b.mp4 in {tmp_path / 'a.tar'}" in index[1].reason
    assert len(index) == 5


def test_hard_links_are_followed(tmp_path):
    for name, content in samples([0]):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        os.link(tmp_path / name, tmp_path / name.replace("0", "1"))
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("0.mp4", "0.txt", "1.mp4", "1.txt"):
            tar.add(tmp_path / name, f"./{name}")
    assert outcome(scan(tmp_path / "a.tar", tmp_path)) == [("0", "clip 0"), ("1", "clip 0")]


@pytest.mark.parametrize(
    ("name", "module", "remedy"), [("a.tgz", gzip, "gunzip"), ("a.tar", bz2, "bunzip2"), ("a.tar.xz", lzma, "unxz")]
)
def test_a_compressed_tar_is_refused_with_the_remedy(tmp_path, name, module, remedy):
    (tmp_path / name).write_bytes(module.compress(archive(samples([0]))))
    with pytest.raises(InputError, match=f"{name} is compressed.*{remedy}"):
        scan(tmp_path / name, tmp_path)


def test_files_that_are_not_whole_tars_spoil_no_other(tmp_path):
    (tmp_path / "a.tar").write_text("<html>" * 200)
    (tmp_path / "b.tar").touch()
    (tmp_path / "c.tar").write_bytes(archive(samples([0])) + bytes(2 << 20))  # set aside by a download that stopped
    faults = [fault for _, fault in outcome(scan(tmp_path, tmp_path))]
    assert faults == ["unreadable shard", "truncated shard", "clip 0", "damaged shard"]
