"""Which items, views and controls an evaluation or a sample takes from a run of several sources."""

import json
import pickle

import pytest

import kinoloom
from kinoloom.io.storage import Access
from kinoloom.tools.demo.tasks import write_rig
from kinoloom.tools.evaluation.item_sets import listed_items
from tests.support import write_clip, write_clips, write_recipe


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    write_rig(folder / "rig", 2)
    rig = '{source="rig", rig=[{name="left", id=0}, {name="right", id=1}], weight=3, resolution=[32, 32], fps=8}'
    edges = '{source="clips", tasks={control=1}, controls=["edge"], control={edge="low"}, resolution=[32, 32]}'
    return kinoloom.train(write_recipe(folder, write_clips(folder / "clips", 2)), f"data=[{rig}, {edges}]")


def test_a_run_of_a_rig_makes_one_view_when_asked_and_notes_a_new_control(run, tmp_path, capsys):
    control = [f"dpeth={write_clip(tmp_path / 'depth.mp4', 0, fps=8)}"]
    (video,) = kinoloom.sample(run, prompt="a", control=control, one_view=True, out=tmp_path / "a.mp4")
    assert kinoloom.read_video(video).shape == (9, 32, 32, 3)
    assert "trained on edge, and not on the control dpeth" in capsys.readouterr().err


def test_a_control_sweep_takes_the_table_that_has_the_task(run):
    result = kinoloom.evaluate(run, items=run.parents[1] / "clips", control=["edge"], one_view=True)
    assert [cell["task"] for cell in result["cells"]] == ["control"] * 2


def test_a_table_of_requests_may_compute_controls(run, tmp_path):
    write_clip(tmp_path / "a.mp4", 0, fps=8)
    (tmp_path / "asks.jsonl").write_text(json.dumps({"prompt": "a", "video": "a.mp4", "computed": ["edge"]}))
    assert kinoloom.evaluate(run, items=tmp_path / "asks.jsonl", one_view=True)["cells"][0]["task"] == "control"


def test_every_column_of_a_sweep_has_the_same_items(run, tmp_path):
    rows = [{"prompt": "a", "source_video": write_clip(tmp_path / "a.mp4", 0, fps=8).name}, {"prompt": "b"}]
    (tmp_path / "sweep.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = kinoloom.evaluate(run, items=tmp_path / "sweep.jsonl", sigma_max=[0.8, 1.0], one_view=True)
    assert [cell["prompt"] for cell in result["cells"]] == ["a", "a"]


def test_videos_with_numbers_for_names_are_not_a_numbered_set(tmp_path):
    for stem in ("000040", "000041"):
        write_clip(tmp_path / f"{stem}.mp4", 0)
        (tmp_path / f"{stem}.pkl").write_bytes(pickle.dumps({"prompt": stem}))
    assert [item.name for item in listed_items(str(tmp_path), Access(), None)] == ["000040", "000041"]
