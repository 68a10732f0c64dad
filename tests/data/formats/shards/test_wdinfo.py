"""Cosmos's sets, with one tar for each key, and catalogues of them."""

import io
import json
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from kinoloom.core.errors import InputError
from kinoloom.data.formats.shards.listing import is_shards
from tests.data.formats.shards.tars import batches, cosmos_set, draws, metas, outcome, scan, table, video, write

ROOT = "walks/v0/resolution_720/aspect_ratio_16_9"
TAR = "part_000000/000000.tar"
IDS = st.lists(st.sampled_from(["a", "b", "c", "d.1"]), unique=True)
quick = settings(max_examples=15, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])


@quick
@given(IDS, IDS)
def test_tars_are_joined_by_id_whatever_is_missing_or_out_of_order(tmp_path_factory, filmed, captioned):
    folder = tmp_path_factory.mktemp("set")
    wdinfo = cosmos_set(folder, ROOT, [filmed])
    write(folder / ROOT / "metas" / TAR, [(f"{each}.json", metas(each)) for each in captioned])
    whole = set(filmed) & set(captioned)
    expected = {each.replace(".", "-"): each if each in whole else "missing member" for each in filmed + captioned}
    assert outcome(scan(wdinfo, folder)) == list(expected.items())


JSON = st.recursive(st.none() | st.integers() | st.text("a./\0", max_size=4), st.lists, max_leaves=3)


@quick
@given(st.dictionaries(st.sampled_from(["root", "data_list", "total_key_count"]), JSON, min_size=1))
def test_a_malformed_wdinfo_is_refused_by_name(tmp_path, changes):
    (tmp_path / "wdinfo.json").write_text(json.dumps({"root": "absent", "data_list": ["0.tar"]} | changes))
    if changes.get("data_list") != []:
        with pytest.raises(InputError, match=r"wdinfo\.json"):
            scan(tmp_path / "wdinfo.json", tmp_path)


@pytest.mark.parametrize("changes", [{"root": "\ud800"}, {"data_list": ["\ud800"]}], ids=["root", "data_list"])
def test_a_path_that_is_not_unicode_is_refused_by_its_key(tmp_path, changes):
    (tmp_path / "wdinfo.json").write_text(json.dumps({"root": "absent", "data_list": ["0.tar"]} | changes))
    with pytest.raises(InputError, match=rf"wdinfo\.json: {min(changes)}.*unicode"):
        scan(tmp_path / "wdinfo.json", tmp_path)


def test_the_root_is_found_from_the_wdinfo_or_the_bucket(tmp_path, site):
    apart = cosmos_set(tmp_path / "clips", ROOT, [["a"]], wdinfo="lists/v0")
    for source in (apart, "s3://clips/lists/v0/wdinfo.json", f"{site.url}/clips/lists/v0/wdinfo.json"):
        assert outcome(scan(source, tmp_path)) == [("a", "about a")]
    moved = apart.rename(tmp_path / "wdinfo.json")
    with pytest.raises(InputError, match="does not exist; set `shard_base`"):
        scan(moved, tmp_path)
    assert outcome(scan(moved, tmp_path, shard_base="s3://clips")) == [("a", "about a")]


def test_a_missing_tar_fails_by_name(tmp_path):
    wdinfo = cosmos_set(tmp_path, ROOT, [["a"], ["b"]])
    (tmp_path / ROOT / "metas/part_000000/000001.tar").unlink()
    with pytest.raises(InputError, match=r"metas/part_000000/000001\.tar does not exist"):
        scan(wdinfo, tmp_path)


def test_a_set_of_images(tmp_path):
    wdinfo = cosmos_set(tmp_path, ROOT, [["a"]])
    Image.new("RGB", (40, 30)).save(image := io.BytesIO(), "JPEG")
    captions = {"captions": {"vfc": "a dark room"}, "had_parse_issue": False}
    write(tmp_path / ROOT / "images" / TAR, [("a.jpg", image.getvalue())])
    write(tmp_path / ROOT / "captions_ai_v3p1" / TAR, [("a.json", json.dumps(captions))])
    [clip] = scan(wdinfo, tmp_path, caption_type="ai_v3p1")
    assert (clip.target.width, clip.target.frames, clip.captions[0].text) == (40, 1, "a dark room")


def test_unselected_cameras_are_not_requested(tmp_path, site):
    cosmos_set(tmp_path, ROOT, [["a"]])
    for view in ("head_color", "hand_left", "hand_right"):
        write(tmp_path / ROOT / f"video_{view}" / TAR, [("a.mp4", video())])
        write(tmp_path / ROOT / f"metas_{view}" / TAR, [("a.json", metas(view))])
    [clip] = scan(f"{site.url}/{ROOT}/wdinfo.json", tmp_path, rig="robot", cameras=["hand_right", "head_color"])
    assert [stream.view for stream in clip.streams] == ["hand_right", "head_color"]
    assert not any("hand_left" in path for path in site.requests)


def test_a_catalogue_with_the_resolution_filter_and_other_keys(tmp_path):
    for label in ("lt_720", "720", "1080"):
        cosmos_set(tmp_path, f"walks/resolution_{label}", [[label]], key="h264")
    entry = {"wdinfo": ["walks/resolution_{lt_720,720,1080}/wdinfo.json"], "shard_keys": {"video": "h264"}}
    (catalogue := tmp_path / "sets.json").write_text(json.dumps({"walks": entry}))
    assert is_shards(table(catalogue, catalogue_entry="walks"))
    for choice, kept in (("all", ["lt_720", "720", "1080"]), ("gt720p", ["720", "1080"]), ("gt1080p", ["1080"])):
        index = scan(catalogue, tmp_path, catalogue_entry="walks", resolution_filter=choice)
        assert [clip.id for clip in index if not clip.fault] == kept
        assert [clip.fault for clip in index if clip.fault] == ["resolution filter"] * (3 - len(kept))
    with pytest.raises(InputError, match="has no data set 'runs'; choose from walks"):
        scan(catalogue, tmp_path, catalogue_entry="runs")
    with pytest.raises(InputError, match=r"/video/part_000000/000000\.tar"):
        scan(catalogue, tmp_path, catalogue_entry="walks", shard_keys=["video", "metas"])


def test_aspect_groups_of_90_5_and_5_shards_lose_nothing(tmp_path):
    groups = {"16_9": (90, video(0, 112, 64)), "1_1": (5, video(0, 64, 64)), "9_16": (5, video(0, 36, 64))}
    for aspect, (shards, clip) in groups.items():
        cosmos_set(tmp_path, f"aspect_ratio_{aspect}", [[f"{aspect}-{n}"] for n in range(shards)], clip=clip)
    plan = draws(tmp_path, tmp_path, windows="head")
    first, *others = (batches(plan, 25, workers) for workers in (1, 2, 4))
    assert Counter(name for name, *_ in first) == {f"{a}-{n}": 1 for a in groups for n in range(groups[a][0])}
    assert others == [first, first]
