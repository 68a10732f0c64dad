"""Tars against Python's tarfile, the indexes and records that `pack` writes, wdinfo, catalogues and patterns."""

import io
import json
import tarfile
from contextlib import suppress
from tempfile import TemporaryFile

import pytest
from braceexpand import braceexpand

from kinoloom.core.geometry import Geometry
from kinoloom.data.corpus.source import Source
from kinoloom.data.corpus.statistics import statistics
from kinoloom.data.formats.shards.listing import list_shards
from kinoloom.data.formats.shards.shard import Shard, ShardReader
from kinoloom.data.formats.shards.tar import INDEX, Tar, padded
from kinoloom.data.formats.shards.writer import ShardWriter
from kinoloom.data.index.scanner.findings import as_finding
from kinoloom.data.index.table import Index
from kinoloom.io import storage
from tests.data.formats.files import write
from tests.data.formats.shards.tars import archive, cosmos_set, metas, samples, scan, table
from tests.data.formats.shards.tars import write as write_tar
from tests.fuzz.mutation import changed, damaged

MEMBERS = [("a.mp4", b"v" * 700), ("a.txt", "a"), ("é" * 80 + "/b.1.mp4", b"w" * 512), ("b.json", "")]
FIELDS = [(0, 100), (124, 12), (156, 1), (157, 100), (257, 8), (345, 155), (482, 1)]  # a header's, by offset and length
CONTENTS = [
    b"",
    b"..",
    b"a.txt",
    b"-1",
    b"7" * 11,
    b"1000",
    b"\x80" + b"\x7f" * 11,
    b"\xff" * 12,
    *map(str.encode, "125xgLKS"),
]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    return scan(write_tar(folder / "a.tar", samples([0])), folder)[0]


@pytest.fixture
def read(tmp_path, clip):
    """Indexes a tar and counts its windows. Every video is taken to be one that is sound: decoders are not ours."""
    finding = as_finding(clip.target)
    sound = {name: finding[name] for name in ("width", "height", "frames", "fps", "duration", "gap")}

    def read(data, **keys):
        path, settings = str(write(tmp_path / "a.tar", data)), table("a.tar", **keys)
        reader = ShardReader(Shard({"": path}), [storage.version(path)], settings, lambda *_: sound, deep=False)
        index = Index.write(tmp_path / "a.arrow", reader.clips(1))
        assert all(bool(each.fault) == bool(each.reason) for each in index)
        statistics(Source(settings, index, Geometry()))
        return index

    return read


def with_changed_header(data, chance):
    """With a checksum that holds, so that the change is believed."""
    start = chance.choice([at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"])
    block, (at, length) = bytearray(data[start : start + 512]), chance.choice(FIELDS)
    block[at : at + length] = chance.choice(CONTENTS)[:length].ljust(length, b"\0")
    block[148:156] = b" " * 8
    block[148:155] = b"%06o\0" % sum(block)
    return data[:start] + block + data[start + 512 :]


def test_tars(fuzz, read, tmp_path):
    def case(chance):
        data = archive(MEMBERS, chance.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])).rstrip(b"\0") + bytes(2048)
        data = with_changed_header(data, chance) if chance.random() < 0.6 else damaged(data, chance)
        read(data)
        listing = Tar(str(tmp_path / "a.tar"), storage.version(tmp_path / "a.tar")).listing()
        ranges = {(each.offset, each.size) for each in listing.members}
        assert all(offset + size <= len(data) for offset, size in ranges)
        if not listing.fault:
            with tarfile.open(fileobj=io.BytesIO(data), mode="r:", ignore_zeros=True) as theirs:
                assert ranges == {(each.offset_data, each.size) for each in theirs if each.isreg()}

    fuzz(case, 100)


@pytest.fixture(scope="module")
def packed(tmp_path_factory, clip):
    """The members of a shard that `pack` wrote."""
    path = tmp_path_factory.mktemp("packed") / "a.tar"
    with TemporaryFile() as spool:
        writer = ShardWriter(spool)
        writer.add("0", clip)
        writer.add("1", clip)
        writer.save(path)
    with tarfile.open(path) as tar:
        return path.read_bytes(), [(each.name, tar.extractfile(each).read()) for each in tar]


def variant(data, chance):
    return damaged(data, chance) if chance.random() < 0.2 else json.dumps(changed(json.loads(data), chance)).encode()


def test_stored_indexes(fuzz, read, packed):
    data, [(_, index), *_] = packed

    def case(chance):
        other = variant(index, chance)
        head = archive([(INDEX, other)])[: 512 + padded(len(other))]
        shard = head + data[512 + padded(len(index)) :]
        for clip in read(shard):
            if not clip.fault:
                assert min(clip.target.width, clip.target.frames, clip.target.fps, clip.target.duration) > 0
                assert clip.target.offset + clip.target.length <= len(shard)

    fuzz(case, 100)


def test_packed_records_and_cosmos_captions(fuzz, read, packed):
    _, [_, (_, record), *_] = packed

    def case(chance):
        members = [("a.mp4", "v"), ("a.json", variant(chance.choice([record, metas("a").encode()]), chance))]
        bad, good = read(archive([*members, ("b.mp4", "v"), ("b.txt", "b")]), windows="caption_head")
        assert bad.fault or bad.duration > 0
        assert (good.id, good.captions[0].text) == ("b", "b")

    fuzz(case, 100)


def test_wdinfo_and_catalogues(fuzz, tmp_path):
    wdinfo = cosmos_set(tmp_path, "walks/resolution_720", [["a"], ["b"]])
    whole, catalogue = wdinfo.read_bytes().replace(b"s3://elsewhere", b""), tmp_path / "sets.json"
    entry = {"wdinfo": ["walks/resolution_{720,720}/wdinfo.json"], "shard_keys": {"video": "video"}}
    entries = json.dumps({"walks": entry}).encode()

    def case(chance):
        of_set = chance.random() < 0.5
        wdinfo.write_bytes(variant(whole, chance) if of_set else whole)
        catalogue.write_bytes(entries if of_set else variant(entries, chance).replace(b'"/', b'"').replace(b"..", b""))
        choice = chance.choice(["all", "gt720p"])
        shards, left_out = list_shards(table(catalogue, catalogue_entry="walks", resolution_filter=choice))
        for shard in shards:
            storage.version(shard.location)
        with suppress(UnicodeError, json.JSONDecodeError):
            listed = json.loads(wdinfo.read_bytes())["data_list"]
            if of_set and not left_out:
                assert [each.location.partition("/video/")[2] for each in shards] == list(dict.fromkeys(listed))

    fuzz(case)


def test_patterns(fuzz, tmp_path):
    def case(chance):
        pieces = ["{", "{", "}", "}", ",", "..", "0", "03", "-2", "a", "Z", "{0..3}", "{a,b}", "9" * 30, "..0", "\0"]
        pattern = "s" + "".join(chance.choices(pieces, k=chance.randint(1, 9)))
        found = storage.expand(f"{tmp_path}/{pattern}", storage.Access())
        assert found == [f"{tmp_path}/{name}" for name in braceexpand(pattern, escape=False)]

    fuzz(case)


PATTERNS = {
    "range": "{0..99999999999}",
    "ranges": "{0..999}" * 4,
    "choices": "{a,b}" * 60,
    "letters": "{a..z}" * 9,
    "nested choices": "{a," + "{a,b}" * 60 + "}",
    "nesting": "{a," * 3000 + "}" * 3000,
    "digits": "{0.." + "9" * 5000 + "}",
    "long names": "{0..99999}" + "a" * 100_000,
}


@pytest.mark.parametrize("name", PATTERNS)
def test_bombs_of_patterns(refusal, tmp_path, name):
    assert refusal(list_shards, table(f"{tmp_path}/s{PATTERNS[name]}.tar"))


def header(size, kind=tarfile.REGTYPE, **pax):
    member = tarfile.TarInfo("a.txt")
    member.size, member.type, member.pax_headers = size, kind, pax
    return member.tobuf(tarfile.PAX_FORMAT if pax else tarfile.GNU_FORMAT)


def record(**keys):
    return archive([("a.mp4", "v"), ("a.json", json.dumps({"kinoloom": 1, "id": "a", "streams": {"mp4": {}}} | keys))])


TARS = {
    "huge member": lambda: header(2**80),
    "huge name": lambda: header(2**40, tarfile.GNUTYPE_LONGNAME) + bytes(2048),
    "negative size": lambda: header(-512) + bytes(2048),
    "chain of names": lambda: header(0, tarfile.GNUTYPE_LONGNAME) * 3000,
    "digits in a header": lambda: header(300_000, tarfile.XHDTYPE) + b"1" * 300_000 + bytes(2048),
    "overlapping records": lambda: header(300_000, tarfile.XHDTYPE) + b"2 " * 149_999 + b"=\n" + bytes(2048),
    "sparse map": lambda: (
        header(512, **{"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}) + b"9999999999\n" + bytes(2048)
    ),
    "dots in a name": lambda: archive([("a." * 200_000 + "txt", "a")]),
    "ever longer names": lambda: archive([("a." * n + "txt", "a") for n in range(1, 1100)]),
    "nested captions": lambda: archive([("a.mp4", "v"), ("a.json", "[" * 300_000)]),
    "exponent": lambda: record(start="1e999999999"),
}


@pytest.mark.parametrize("name", TARS)
def test_bombs_of_tars(refusal, read, name):
    data, found = TARS[name](), []
    assert refusal(lambda: found.extend(read(data))) is None
    assert found
    assert all(clip.fault for clip in found)


@pytest.mark.parametrize(
    "text",
    [
        "[" * 300_000,
        json.dumps({"root": "resolution_" + "9" * 5000, "data_list": ["a"]}),
        json.dumps({"root": "", "data_list": [0] * 100_000}),
    ],
    ids=len,
)
def test_bombs_of_wdinfo(refusal, tmp_path, text):
    assert refusal(list_shards, table(write(tmp_path / "wdinfo.json", text), resolution_filter="gt720p"))
