import json

import pytest
import torch

from kinoloom import InputError, evaluate, read_video, sample
from kinoloom.app.cli import main
from kinoloom.engine.sampling import videos
from tests.support import metrics, write_clip, write_manifest
from tests.tools.evaluation import folders


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("first\nsecond\nthird\n")
    return tmp_path / "prompts.txt"


def test_with_no_options_it_scores_held_out_clips_under_their_own_conditions(run, capsys):
    main(["eval", str(run)])
    text, folder = capsys.readouterr().out, run / "eval" / "held-out"
    results = json.loads((folder / "results.json").read_text())
    cells, (group,), (loss,) = results["cells"], results["groups"], results["losses"]
    assert (results["held_out"], loss["step"], group["settings"]["step"]) == (True, 4, 4)
    trained = {clip for (clips,) in metrics(run, "samples") for clip in clips}
    assert not trained & {cell["item"].split()[0] for cell in cells}
    assert {cell["task"]: [each["name"] for each in cell["inputs"]] for cell in cells} == {
        "t2v": ["target"],
        "i2v": ["first_frame", "target"],
        "control": ["depth", "target"],
        "extend": ["opening", "target"],
    }
    assert all((folder / each["file"]).exists() for cell in cells for each in (cell, *cell["inputs"]))
    counts = {name: score["count"] for name, score in group["scores"].items()}
    assert counts == {"psnr": 8, "ssim": 8, "motion": 8, "flicker": 8, "given_psnr": 4}
    assert f"{loss['loss']:.4g} ±" in text
    assert f"{group['scores']['psnr']['mean']:.4g} ±" in text
    assert cells[0]["file"] in (run / "report.html").read_text()


def test_with_nothing_held_out_it_says_so_and_a_rig_runs_on_as_far_as_its_controls(rig, capsys, seen):
    results = evaluate(rig, length=40, strength=[0.0, 1.0])
    assert "No clip is held out" in capsys.readouterr().err
    assert (results["title"], results["held_out"]) == ("Training clips (none is held out)", False)
    base, adapted = results["losses"]
    assert base["loss"] == pytest.approx(evaluate(rig, step=[0], videos=0, name="base")["losses"][0]["loss"])
    assert adapted["loss"] != base["loss"]
    assert read_video(f"{results['folder']}/{results['cells'][0]['file']}").shape == (22, 32, 64, 3)
    assert [each.conditioning.view_ids for each in seen] == [(0, 1)] * 6


def test_a_cell_is_what_sample_gives_for_its_line(run, prompts, tmp_path, seen):
    (cell,) = evaluate(run, items=prompts, start_index=1, end_index=2, seed=[3], guidance=[2.0], name="line")["cells"]
    sample(run, prompts=prompts, out=tmp_path / "out", seed=3, guidance=2.0)
    assert (cell["name"], cell["prompt"]) == ("step-00000004/0001_guidance-2_seed-3", "second")
    torch.testing.assert_close(seen[0].latents, seen[2].latents, atol=1e-5, rtol=0)


def test_an_interrupted_sweep_continues_where_it_stopped(run, prompts, monkeypatch, seen):
    sweep, save, saved = {"items": prompts, "step": [2, 4], "guidance": [1.0, 2.0]}, videos.save, []

    def interrupting(path, *rest):
        if len(saved) == 7:
            raise KeyboardInterrupt
        saved.append(path)
        save(path, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(videos, "save", interrupting)
        evaluate(run, name="stopped", **sweep)
    seen.clear()
    resumed = evaluate(run, name="stopped", **sweep)
    assert (len(seen), len(resumed["cells"]), len(resumed["groups"])) == (5, 12, 4)
    for cell, whole in zip(resumed["cells"], evaluate(run, name="whole", **sweep)["cells"], strict=True):
        assert cell["file"] == whole["file"]
        assert cell["scores"] == pytest.approx(whole["scores"], rel=0.05)


def test_only_the_cells_that_a_change_touches_are_made_again(run, prompts, seen):
    def made(*overrides, **options):
        seen.clear()
        evaluate(run, *overrides, items=prompts, name="changes", **options)
        return len(seen)

    assert [made(), made(), made(seed=[0, 1]), made("sampling.steps=1")] == [3, 0, 3, 3]
    prompts.write_text("first\nanother\nthird\n")
    assert made() == 1


def test_a_control_sweep_computes_weighs_and_starts_from_each_video(run, tmp_path, seen, capsys):
    axes = "--control edge:low --control edge+blur --control-weight 0.5 --sigma-max 0.1 --sigma-max 1"
    main(["eval", str(run), "--items", str(folders.videos(tmp_path / "sweep")), "--json", *axes.split()])
    output = capsys.readouterr()
    results = json.loads(output.out)
    assert [([(each.name, each.weight) for each in call.conditioning.conditions], call.sigma_max) for call in seen] == [
        (controls, level) for controls in ([("edge", 0.5)], [("edge", 0.5), ("blur", 0.5)]) for level in (0.1, 1)
    ]
    near, far = (group["scores"] for group in results["groups"][2:])
    assert all(near[name]["mean"] > far[name]["mean"] for name in ("psnr", "blur_ssim"))
    assert "edge_f1" in near
    (fault,) = results["left_out"]
    assert "c.mp4 has 6 frames" in fault
    assert output.err.count("c.mp4") == 1


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (folders.prompts, [("000000", "t2v"), ("000001", "t2v"), ("000002", "t2v")]),
        (folders.videos, [("a.b", "i2v"), ("deep/c", "i2v")]),
        (folders.extensions, [("000000", "extend"), ("000001", "extend")]),
    ],
)
def test_cosmos_layouts_are_told_apart(run, tmp_path, layout, expected):
    cells = evaluate(run, items=layout(tmp_path / layout.__name__))["cells"]
    assert [(cell["item"], cell["task"]) for cell in cells] == expected
    assert [cell["prompt"] for cell in cells[:2]] == ["item 0", "item 1"]


def test_a_training_manifest_gives_its_clips_with_their_targets(run, tmp_path):
    manifest = write_manifest(tmp_path, 3)
    (tmp_path / "1.mp4").write_bytes(b"no video")
    results = evaluate(run, items=manifest, task="tiv2v")
    assert [cell["item"] for cell in results["cells"]] == ["0.mp4 tiv2v", "2.mp4 tiv2v"]
    assert [each["name"] for each in results["cells"][0]["inputs"]] == ["source", "reference", "target"]
    assert [fault.split(":")[0] for fault in results["left_out"]] == ["1.mp4"]


def test_a_table_of_requests_needs_no_targets_and_loses_only_its_bad_rows(run, tmp_path):
    write_clip(tmp_path / "a.png", 0, frames=1)
    rows = [{"caption": "[a]", "image": "a.png"}, {"image": "none.png"}, {"references": ["a.png"]}, {"promt": "a"}]
    (tmp_path / "asks.jsonl").write_text("\n".join([*map(json.dumps, rows), "{cut"]))
    results = evaluate(run, items=tmp_path / "asks.jsonl")
    assert [(cell["prompt"], cell["task"]) for cell in results["cells"]] == [("[a]", "i2v"), ("", "multi_imgs_to_v")]
    assert [fault[:4] for fault in results["left_out"]] == ["0001", "0003", "0004"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"items": "none.txt"}, "do not exist"),
        ({"end_index": 9}, "has items 0 to 2, not 0 to 8"),
        ({"step": [3]}, "no checkpoint of step 3 of this run; it has 2, 4"),
        ({"sigma_max": [2.0]}, "sigma_max is 2.0"),
        ({"sigma_max": [0.5]}, "No item can be used.*starts from a video"),
        ({"control": ["edge"]}, "No item can be used.*computed from a video"),
        ({"name": "../up"}, "not a plain folder name"),
        ({"frames": 8}, "use 5 or 9"),
        ({"task": "dance"}, "task is 'dance'"),
        ({"items": None, "task": "v2v"}, "the run trained on t2v"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(run, prompts, no_model, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(run, **{"items": prompts} | options)
