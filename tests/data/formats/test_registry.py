"""Which format reads a source, the keys that each declares, and adding one as the manual says."""

import re
import shlex
import sys
import tarfile
from fractions import Fraction
from pathlib import Path

import pytest

import kinoloom.data.formats
from kinoloom import InputError
from kinoloom.data.formats.registry import FORMAT_KEYS, format_of, formats
from kinoloom.data.settings import DataSettings
from tests.data.formats.files import jsonl, video, write
from tests.support import metrics, write_clip, write_recipe

PAGE = (Path(__file__).parents[3] / "docs/adding-a-format.md").read_text("utf-8")
BRIEF = "train.steps=2", "train.batch=2", "model.blocks=1", "cache.workers=0", "validation.prompts=[]"


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def name_of(source, **keys):
    return format_of(DataSettings.parse({"source": str(source), **keys})).name


@pytest.fixture
def added(tmp_path, monkeypatch):
    """A folder in which a new module counts as one of Kinoloom's formats."""
    monkeypatch.setattr(kinoloom.data.formats, "__path__", [*kinoloom.data.formats.__path__, str(tmp_path / "added")])
    (tmp_path / "added").mkdir()
    formats.cache_clear()
    yield tmp_path / "added"
    formats.cache_clear()
    for module in ("kinoloom.data.formats.clip_list", "my_package", "my_package.clip_list"):
        sys.modules.pop(module, None)


@pytest.fixture
def sources(root):
    """A source in each format that lists files."""
    video(root / "folder/a.mp4", "a")
    video(root / "cosmos/videos/a.mp4")
    write(root / "cosmos/metas/a.txt", "a")
    with tarfile.open(write(root / "shards/0.tar", b""), "w") as tar:
        tar.add(root / "folder/a.mp4", "a.mp4")
    return {
        "musubi": write(root / "musubi.json", '{"datasets": [{"video_directory": "folder"}]}'),
        "shards": root / "shards",
        "cosmos_folder": root / "cosmos",
        "manifest": jsonl(root / "rows.jsonl", {"video": "folder/a.mp4", "caption": "a", "story": "b"}),
        "folder": root / "folder",
    }


def test_the_manuals_format_is_one_new_file_and_is_scanned_and_trained_on(root, added, monkeypatch, capsys):
    write(added / "clip_list.py", block("python"))
    monkeypatch.chdir(root)
    write(root / "dogs.clips", block("text") + "\ngone.mp4 | a dog has gone\nno bar\n")
    write_clip(root / "walk.mp4", 0)
    write_clip(root / "run.mp4", 1)
    scanned, started, trained = (shlex.split(line)[2] for line in block("sh").splitlines())

    outcomes = [clip.get("caption") or clip["fault"] for clip in kinoloom.scan(scanned)["clips"]]
    assert outcomes == ["a dog walks", "a dog runs", "missing", "malformed line"]
    kinoloom.init(started)
    run = kinoloom.train(trained, *BRIEF, 'data.columns={ video = "clip" }')
    assert {sample for (step,) in metrics(run, "samples") for sample in step} == {"line 1", "line 2"}
    warning = re.search(r"data\[0\].*", PAGE)[0].replace("/data", str(root))
    assert capsys.readouterr().err.count(warning) == 1


def test_a_new_format_may_give_times_as_plain_numbers_and_reads_text_as_windows_saves_it(root, added):
    times = "(Caption(caption),), start=[None, 0.1][number - 1], end=[1, 0.3][number - 1])"
    write(added / "clip_list.py", block("python").replace("(Caption(caption),))", times))
    source = write(root / "dogs.clips", "walk.mp4 | a café\r\nwalk.mp4 | a dog\r\n".encode("utf-16"))
    write_clip(root / "walk.mp4", 0)
    settings = DataSettings.parse({"source": str(source)})
    spans = [(clip.start, clip.end) for clip in format_of(settings).clips(settings)]
    assert spans == [(0, 1), (Fraction(1, 10), Fraction(3, 10))]
    assert [clip.get("caption") for clip in kinoloom.scan(source)["clips"]] == ["a café", "a dog"]


def test_a_plugin_is_asked_before_the_format_that_takes_any_folder(root, tmp_path, added, monkeypatch):
    site, entry = tmp_path / "site", block("toml").splitlines()[1].replace('"', "")
    write(site / "my_package/clip_list.py", block("python").replace(".is_file()", ".exists()"))
    write(site / "my_package-1.dist-info/METADATA", "Name: my-package\nVersion: 1\n")
    write(site / "my_package-1.dist-info/entry_points.txt", f"[kinoloom.formats]\n{entry}\n")
    monkeypatch.syspath_prepend(site)
    assert name_of(video(root / "dogs.clips/a.mp4").parent) == "clip_list"
    assert name_of(root) == "folder"


def test_each_source_goes_to_the_first_format_that_recognises_it(root, sources):
    assert [name_of(source) for source in sources.values()] == list(sources)
    assert name_of(root / "module:object") == "torch_dataset"
    assert name_of(root / "folder/a.mp4") == name_of(video(root / "named.csv/a.mp4").parent) == "folder"
    assert name_of(sources["cosmos_folder"], shards=["*.tar"]) == "shards"
    assert name_of(sources["musubi"], shards=["*.tar"]) == "musubi"


def test_a_source_that_no_format_recognises_is_explained(root):
    for source, fault in {
        "s3://bucket/a.mp4": "is not a manifest or tar shards",
        root / "gone.mp4": "does not exist",
        root / "gone.csv": "does not exist",
        write(root / "notes.doc", "a"): "is of no known kind",
    }.items():
        with pytest.raises(InputError, match=re.escape(f"The source {source} {fault}")):
            name_of(source)


@pytest.mark.parametrize(
    ("name", "ignored"),
    [
        ("musubi", ["caption_type", "resolution_filter"]),
        ("shards", ["columns"]),
        ("cosmos_folder", ["columns", "resolution_filter"]),
        ("manifest", ["caption_type", "resolution_filter"]),
        ("folder", ["caption_type", "resolution_filter"]),
    ],
)
def test_a_changed_key_that_the_format_does_not_read_is_reported(tmp_path, sources, capsys, name, ignored):
    changed = {"columns": {"caption": "story"}, "caption_type": "vila_caption", "resolution_filter": "gt720p"}
    harmless = {"view_keys": "name", "default_caption": "a video", "retries": 1}
    assert kinoloom.scan(write_recipe(tmp_path, sources[name], data=changed | harmless))["clips"]
    said = rf"data\[0\]\.(\w+) has no effect, as {re.escape(str(sources[name]))} is in the {name} format"
    assert sorted(re.findall(said, capsys.readouterr().err)) == ignored


@pytest.mark.parametrize(
    ("name", "read", "unread"),
    [
        ("shards", {"resolution_filter": "gt720p"}, {"columns": {"caption": "story"}}),
        ("cosmos_folder", {"default_caption": "a video"}, {"resolution_filter": "gt720p"}),
        ("manifest", {"columns": {"caption": "story"}}, {"caption_type": "vila_caption"}),
    ],
)
def test_only_a_declared_key_gives_a_source_another_index(sources, scan, name, read, unread):
    usual, other, same = (scan(sources[name], **keys).index.path for keys in ({}, read, unread))
    assert usual == same != other


def test_the_manual_lists_each_format_with_its_order_and_keys():
    rows = re.findall(r"(?m)^\| (\d+) \| `(\w+)` \| .* \|(.*)\|$", PAGE)
    listed = [(int(order), name, tuple(re.findall(r"\w+", keys))) for order, name, keys in rows]
    assert listed == [(each.order, each.name, each.keys) for each in formats()]
    assert FORMAT_KEYS <= {key for each in formats() for key in each.keys} <= DataSettings.model_fields.keys()
    assert set(re.findall(r"`(\w+)`", re.search(r"through a format:(.*?)\.", PAGE, re.DOTALL)[1])) == FORMAT_KEYS
