"""In any tree of folders, each file that FFmpeg or Pillow can show is used or listed."""

import io
import os
import tarfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import av
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image

from kinoloom.core.errors import InputError
from kinoloom.data.corpus.accounts import accounts, remarked, summary
from kinoloom.data.index.remarks import ORPHAN, PASSED_OVER
from kinoloom.io.media import frame_files
from tests.data.formats.files import outcomes, video, video_bytes, write
from tests.io.media.clips import numbered

FOLDERS = ["videos", "captions", "metas", "depth", "checkpoints", "samples", ".git", "__MACOSX", "frames", "more"]
ENDINGS = [".mp4", ".MOV", ".h264", ".ogg", ".png", ".tga", ".sgi", ".ppm", ".mp4.part", ".dat", ".txt", ".json", ""]
MARKERS = {
    "recipe.toml": "",
    "run.json": "{}",
    "metadata.csv": "file_name,text\nframes,x\nvideos/a.mp4,y\n",
    "captions.json": '{"a.mp4": ["x"]}',
    "videos.txt": "videos/a.mp4",
    "prompts.txt": "x",
    "a.txt": "x",
    "shard.tar": None,
    "empty/.keep": "",
}

folders = st.lists(st.sampled_from(FOLDERS), max_size=2)
names = st.builds(str.__add__, st.sampled_from(["a", "b", ".c", "._a"]), st.sampled_from(ENDINGS))
media = st.tuples(folders, names, st.sampled_from(["mp4", "PNG", "TGA", "SGI"]))
markers = st.tuples(folders, st.sampled_from(list(MARKERS)), st.none())
trees = st.tuples(st.lists(media, min_size=1, max_size=5), st.lists(markers, max_size=4), st.lists(folders, max_size=2))


@cache
def content(kind):
    file = io.BytesIO()
    if kind == "mp4":
        return video_bytes()
    if kind:
        Image.fromarray(numbered(0)).save(file, kind)
    else:
        with tarfile.open(fileobj=file, mode="w") as tar:
            (member := tarfile.TarInfo("a.mp4")).size = len(video_bytes())
            tar.addfile(member, io.BytesIO(video_bytes()))
    return file.getvalue()


def can_be_shown(path):
    with suppress(OSError), Image.open(path):
        return True
    with suppress(av.FFmpegError, IndexError), path.open("rb") as file, av.open(io.BytesIO(file.read())) as container:
        return next(container.decode(video=0), None) is not None
    return False


def check(tree, root, scan):
    files, others, empty = tree
    for parts in empty:
        root.joinpath(*parts).mkdir(parents=True, exist_ok=True)
    for parts, name, kind in [*files, *others]:
        write(root.joinpath(*parts, name), content(kind) if kind or MARKERS[name] is None else MARKERS[name])
    try:
        source = scan(root)
    except InputError as error:  # a refusal of the whole source is not silent
        assert str(root) in str(error)
        return
    clips = list(accounts(source, windows=False))
    listed = {each["path"] for each in clips if each["reason"]}
    places = set(map(Path, listed | {*remarked(source, PASSED_OVER), *remarked(source, ORPHAN)}))
    for used in (Path(each.location) for clip in source.index if not clip.fault for each in clip.streams):
        places.update(frame_files(used) if used.is_dir() else [used])
    reasons = " ".join(each["reason"] or "" for each in clips)
    for path in (Path(folder, name) for folder, _, found in os.walk(root) for name in found):
        if path.name not in MARKERS and can_be_shown(path):
            assert places & {path, *path.parents} or str(path) in reasons, path


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(trees)
@example(([([], "a.tga", "TGA"), ([], "a.ogg", "mp4")], [([], "shard.tar", None)], []))
@example(([([], "a.mp4", "mp4"), ([], "a.txt", "mp4")], [([], "metadata.csv", None)], []))
@example(([(["videos"], "a.mp4", "mp4"), (["more"], "b.txt", "PNG")], [(["captions"], "a.txt", None)], []))
def test_each_file_that_can_be_shown_is_used_or_listed(tmp_path_factory, scan, tree):
    check(tree, tmp_path_factory.mktemp("tree"), scan)


@pytest.mark.slow
@settings(max_examples=1000, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(trees)
def test_that_holds_for_many_more_trees(tmp_path_factory, scan, tree):
    check(tree, tmp_path_factory.mktemp("tree"), scan)


def test_an_empty_captions_folder_hides_nothing(root, scan):
    video(root / "videos/a.mp4", "a"), video(root / "more/b.mp4", "b")
    (root / "captions").mkdir()
    assert outcomes(scan(root)) == {"more/b.mp4": "b", "videos/a.mp4": "a"}
    write(root / "captions/a.txt", "now in Cosmos's layout")
    assert outcomes(scan(root)) == {"a.mp4": "now in Cosmos's layout", "more/b.mp4": ["outside the layout"]}


def test_a_folder_with_a_recipe_and_checkpoints_is_read_but_a_run_is_not(root, scan):
    for name in ("recipe.toml", "checkpoints/model.safetensors", "runs/a/recipe.toml", "runs/a/run.json"):
        write(root / name, "")
    video(root / "clips/a.mp4", "a"), video(root / "runs/a/samples/b.mp4", "a sample")
    source = scan(root)
    assert outcomes(source) == {"clips/a.mp4": "a"}
    assert "Passed over: recipe.toml, checkpoints/, runs/a/" in summary(source)
