import shutil
import tomllib

import pytest
from pydantic import ValidationError

import kinoloom
from kinoloom.core.errors import InputError
from kinoloom.data.decode import decode
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.rigs import RIGS, views
from tests.data.formats.cosmos.sets import drawn, faults, metas, scanned, video, wdinfo, write
from tests.io.media.clips import numbers
from tests.upstream.cosmos_shards import CAMERAS

NAMES = list(CAMERAS)
HDMAP = {"tasks": {"control": 1}, "controls": ["hdmap"]}


def driving(style):
    """Camera v shows numbers from 100·v, and its HD map from 1000 + 100·v."""
    sample, listed = {}, [None] * 7
    for view, (name, position) in enumerate(CAMERAS.items()):
        listed[position] = metas((0, 8), label=f"view {view}")
        pictures, maps = video(8, 100 * view), video(8, 1000 + 100 * view)
        if style == "name":
            captions = f"metas_{name}_10s_chunks_qwen2p5_vl_32b.json"
            sample |= {f"video_{name}.mp4": pictures, f"control_{name}.mp4": maps, captions: listed[position]}
        else:
            sample |= {f"video_{position}.mp4": pictures, f"world_scenario_{position}.mp4": maps, "metas.json": listed}
    return sample


def firsts(slices):
    return [numbers(pixels)[0] for pixels in decode(slices)]


@pytest.mark.parametrize("style", ["name", "position"])
@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({"rig": "driving7"}, range(7)),
        ({"rig": "driving4"}, [0, 1, 3, 5]),
        ({"rig": "driving7", "cameras": [NAMES[5], NAMES[2]]}, [5, 2]),
    ],
)
def test_each_view_has_its_own_id_pixels_control_and_caption(tmp_path, style, keys, ids):
    source = scanned(wdinfo(tmp_path, {"a": driving(style)}), tmp_path, view_keys=style, **HDMAP, **keys)
    (example,) = drawn(source)
    assert example.spec.view_ids == tuple(ids) and views(source.settings) == len(ids)
    assert example.spec.captions == tuple(f"view {view} 0" for view in ids)
    assert firsts(example.targets) == [100 * view for view in ids]
    assert firsts(example.spec.conditions[0].slices) == [1000 + 100 * view for view in ids]


def test_the_tars_of_unselected_cameras_are_never_opened(tmp_path):
    location = wdinfo(tmp_path, {"a": driving("name")})
    for folder in location.parent.glob("*camera*"):
        if NAMES[3] not in folder.name:
            shutil.rmtree(folder)
    assert firsts(drawn(scanned(location, tmp_path, rig="driving7", cameras=[NAMES[3]], **HDMAP))[0].targets) == [300]


def test_a_sample_that_lacks_a_view_is_rejected_alone(tmp_path):
    whole = driving("position")
    lacking = {field: content for field, content in whole.items() if field != "video_5.mp4"}
    location = wdinfo(tmp_path, {"a": whole, "b": lacking, "c": whole})
    source = scanned(location, tmp_path, rig="driving4", view_keys="position")
    assert faults(source) == {"a": None, "b": "missing member", "c": None}


def test_a_driving_folder_gives_every_view_the_front_cameras_caption(tmp_path):
    files = {f"captions/ftheta_{NAMES[0]}/a.json": {"caption": "a road"}, f"videos/ftheta_{NAMES[1]}/b.mp4": video(8)}
    for view in (1, 3):
        files[f"videos/ftheta_{NAMES[view]}/a.mp4"] = video(8, 100 * view)
        files[f"control_input_hdmap_bbox/ftheta_{NAMES[view]}/a.mp4"] = video(8, 1000 + 100 * view)
    folder = write(tmp_path / "set", files)
    source = scanned(folder, tmp_path, rig="driving7", cameras=[NAMES[3], NAMES[1]], **HDMAP)
    assert faults(source) == {"a.mp4": None, "b.mp4": "missing view"}
    (example,) = drawn(source)
    assert example.spec.captions == ("a road", "a road")
    assert firsts([*example.targets, *example.spec.conditions[0].slices]) == [300, 100, 1300, 1100]
    with pytest.raises(InputError, match=f"no folder for {NAMES[0]}"):
        scanned(folder, tmp_path, rig="driving4")
    with pytest.raises(InputError, match="set `rig`"):
        scanned(folder, tmp_path)


@pytest.mark.parametrize(
    ("cameras", "keys"),
    [
        ([f"ftheta_{name}" for name in NAMES], {"rig": "driving7"}),
        ([NAMES[2], NAMES[0]], {"rig": "driving7", "cameras": [NAMES[0], NAMES[2]]}),
        (["ftheta_top", "side"], {"rig": [{"name": "side", "id": 0}, {"name": "top", "id": 1}]}),
    ],
)
def test_scan_and_init_tell_a_rig_from_its_folders(tmp_path, cameras, keys):
    files = {f"videos/{camera}/a.mp4": video(12) for camera in cameras}
    files["videos/.ipynb_checkpoints/notes.json"] = {}
    folder = write(tmp_path / "set", files | {f"captions/{camera}/a.json": {"caption": "a road"} for camera in cameras})
    assert [clip["status"] for clip in kinoloom.scan(folder)["clips"]] == ["used"]
    (table,) = tomllib.loads(kinoloom.init(folder, out=tmp_path / "rig.toml").read_text())["data"]
    assert table.items() >= keys.items()


@pytest.mark.parametrize("names", [["train/1"], ["cats/1", "cats/2", "dogs/1", "dogs/3"]])
def test_other_folders_are_not_taken_for_cameras(tmp_path, names):
    folder = write(tmp_path, {f"videos/{name}.mp4": video(12) for name in names} | {"metas/1.json": {}})
    with pytest.raises(InputError, match="if each is a camera"):
        kinoloom.scan(folder)


@pytest.mark.parametrize(("family", "line"), [("cosmos", "camera_count = 3"), ("wan", 'cameras = ["head_color"]')])
def test_init_suits_a_rig_to_the_family(tmp_path, family, line):
    folder = write(tmp_path / "set", {f"videos/{camera.name}/a.mp4": video(12) for camera in RIGS["robot"]})
    assert line in kinoloom.init(folder, model=family, out=tmp_path / "rig.toml").read_text()


def test_the_robot_has_two_controls_for_each_view(tmp_path):
    files = {
        f"{folder}/{name}/a.mp4": video(8, first + 100 * view)
        for view, name in enumerate(["head_color", "hand_left", "hand_right"])
        for folder, first in (("videos", 0), ("control_input_depth", 1000), ("control_input_seg", 300))
    }
    folder = write(tmp_path / "set", files | {"captions/head_color/a.json": {"caption": "stacking"}})
    (example,) = drawn(scanned(folder, tmp_path, rig="robot", tasks={"control": 1}))
    found = {condition.name: firsts(condition.slices) for condition in example.spec.conditions}
    assert found == {"depth": [1000, 1100, 1200], "seg": [300, 400, 500]}


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"rig": "robot", "offset_frames": [5, 2]}, "reversed range"),
        ({"rig": "robot", "cameras": ["head"]}, "no camera 'head'; choose from head_color"),
        ({"rig": "robot", "view_prefixes": {"tail": "x"}}, "no camera 'tail'"),
        ({"rig": "robot", "cameras": ["hand_left"], "caption_camera": "head_color"}, "not among the cameras in use"),
        ({"rig": "robot", "cameras": ["hand_left", "hand_left"]}, "twice"),
        ({"rig": [{"name": "a", "id": 0}, {"name": "b", "id": 0}]}, "view id 0 twice"),
        ({"cameras": ["hand_left"]}, "need a rig"),
    ],
)
def test_a_rig_that_cannot_work_is_refused_before_reading(keys, remedy):
    with pytest.raises(ValidationError, match=remedy):
        DataSettings.parse({"source": "nowhere"} | keys)
