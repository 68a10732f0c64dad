import json
import shutil
import socket
import subprocess
import sys
from statistics import fmean

import numpy as np
import pytest

from kinoloom import evaluate, train
from kinoloom.app.commands.common import open_corpus
from kinoloom.engine.checkpoint.log import Log
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io.media import write_video
from kinoloom.tools.evaluation.examples import fixed_examples
from kinoloom.tools.evaluation.loss import FixedLoss
from tests.engine.sampling.fixtures import MODEL, TRAIN
from tests.support import metrics, write_clip, write_clips, write_recipe


def logged(run):
    return Log(run / "held_out.jsonl").read()


def small_recipe(folder, **settings):
    clips = write_clips(folder / "clips", 8)
    return write_recipe(folder, clips, data={"held_out": 0.4}, model=MODEL, train=TRAIN | {"keep": 1}, eval=settings)


def test_training_logs_the_loss_by_task_and_noise_level(run):
    first, last = logged(run)
    assert (first["step"], last["step"], last["windows"]) == (2, 4, 5)
    assert last["tasks"].keys() == {"t2v", "i2v", "control", "extend"}
    assert list(last["sigmas"]) == ["0.1", "0.3", "0.5", "0.7", "0.9"]
    assert last["loss"] == pytest.approx(fmean(last["sigmas"].values()))
    assert last["loss"] < first["loss"]


def test_eval_measures_the_same_loss_at_any_micro_batch_and_recipe_seed(run):
    losses = evaluate(run, "train.micro_batch=1", "seed=7", all_steps=True, videos=0, name="loss")["losses"]
    for again, line in zip(losses, logged(run), strict=True):
        assert again["fingerprint"] == line["fingerprint"]
        assert again["tasks"] == pytest.approx(line["tasks"], rel=1e-5)
        assert again["low"] < again["loss"] < again["high"]


def test_the_windows_are_held_out_distinct_and_spread_over_the_clips(tmp_path):
    for number in range(8):
        write_clip(tmp_path / "clips" / f"{number}.mp4", number, "a", frames=27)
    recipe = write_recipe(tmp_path, tmp_path / "clips", data={"held_out": 0.5, "repeats": 3})
    corpus = open_corpus(recipe)
    (source,) = corpus.sources
    held = {source.index[row].id for row in np.flatnonzero(source.held_out)}
    few, every = (fixed_examples(corpus, corpus.held_out(), count, 0) for count in (len(held), 1000))
    assert 1 < len(held) < 8
    assert {example.clip for example in few} == held
    assert len({(example.clip, example.targets[0].frames[0]) for example in every}) == len(every) == 3 * len(held)
    assert every[: len(few)] == few


def test_measuring_does_not_disturb_training(tmp_path):
    recipe = small_recipe(tmp_path)
    runs = [train(recipe, "train.ema=0.9", f"eval.every={every}", f"output=every-{every}") for every in (1, 100)]
    assert [len(logged(run)) for run in runs] == [4, 1]
    assert metrics(runs[0], "samples", "loss", "grad_norm") == metrics(runs[1], "samples", "loss", "grad_norm")
    assert logged(runs[0])[-1] == logged(runs[1])[-1]


def test_the_best_checkpoint_is_kept_across_a_resume_until_it_is_beaten(tmp_path, monkeypatch):
    script, summary = iter([5.0, 4.0, 1.0, 2.0, 3.0, 2.0, 0.5, 2.0]), FixedLoss.summary
    monkeypatch.setattr(FixedLoss, "summary", lambda *args: summary(*args) | {"loss": next(script)})
    recipe = small_recipe(tmp_path, every=1, keep_best=True)
    run = train(recipe)
    assert Run(run).checkpoints.steps() == [3, 4]
    Log(run / "held_out.jsonl").append(logged(run)[-1] | {"step": 5, "loss": 0.0})  # as a killed process leaves it
    assert Run(train(recipe, "train.steps=6")).checkpoints.steps() == [3, 6]
    assert Run(train(recipe, "train.steps=8")).checkpoints.steps() == [7, 8]
    assert [line["step"] for line in logged(run)] == list(range(1, 9))


@pytest.mark.parametrize("steps", [4, 5], ids=["at its end", "on its way"])
def test_a_run_stopped_before_it_was_evaluated_catches_up(tmp_path, steps):
    recipe, prompts = small_recipe(tmp_path, every=2), ('validation.prompts=["a"]', "validation.every=2")
    run = train(recipe, *prompts)
    whole, videos = logged(run), run / "samples" / "step-00000004"
    (run / "held_out.jsonl").write_text(json.dumps(whole[0]) + "\n")
    shutil.rmtree(videos)
    train(recipe, *prompts, f"train.steps={steps}")
    assert logged(run)[:2] == whole
    assert (videos / "0000.mp4").exists()


def test_a_branch_does_not_evaluate_the_step_that_it_has_no_checkpoint_of(tmp_path):
    recipe = small_recipe(tmp_path, every=2, keep_best=True)
    (train(recipe) / "held_out.jsonl").unlink()
    branch = train(recipe, "output=branch", "train.steps=6", "train.branch_from=runs/recipe/checkpoints/step-00000004")
    assert [line["step"] for line in logged(branch)] == [6]


def test_a_damaged_held_out_clip_is_reported_once_and_left_out(tmp_path, monkeypatch, capsys):
    recipe, begin = small_recipe(tmp_path, every=1), FixedLoss.__init__
    corpus = open_corpus(recipe)
    damaged, *rest = fixed_examples(corpus, corpus.held_out(), 32, 0)

    def after_damage(*args):
        (tmp_path / "clips" / damaged.clip).write_bytes(b"no video")
        begin(*args)

    monkeypatch.setattr(FixedLoss, "__init__", after_damage)
    assert [line["windows"] for line in logged(train(recipe, "cache.mode=off"))] == [len(rest)] * 4
    assert capsys.readouterr().err.count(f"The loss leaves out {damaged.clip}") == 1


def test_a_run_overfitted_to_four_clips_shows_held_out_loss_rising_as_training_loss_falls(tmp_path):
    for number in range(8):
        blocks = np.random.default_rng(number).integers(0, 256, (5, 4, 4, 3), np.uint8)
        write_video(tmp_path / "clips" / f"{number}.mp4", blocks.repeat(4, 1).repeat(4, 2), 24)
        (tmp_path / "clips" / f"{number}.txt").write_text(f"clip{number}")
    data = {"resolution": [16, 16], "frames": [5]}
    settings = TRAIN | {"steps": 240, "batch": 4, "learning_rate": 5e-3, "save_every": 1000, "keep": 1}
    tables = {"model": MODEL | {"heads": 2}, "train": settings, "eval": {"every": 20, "keep_best": True}}
    recipe = write_recipe(tmp_path, tmp_path / "clips", data=data, **tables)
    lots = np.sort(open_corpus(recipe).sources[0].index.column("lot"))
    run = train(recipe, f"data.held_out={lots[3:5].mean()}")

    assert len({clip for (clips,) in metrics(run, "samples") for clip in clips}) == 4
    training = np.reshape(metrics(run, "loss"), (-1, 20)).mean(1)
    held = [line["loss"] for line in logged(run)]
    best = int(np.argmin(held))
    assert held[-1] > 1.1 * held[best]
    assert training[-1] < 0.8 * training[best]
    assert Run(run).checkpoints.steps() == [20 * (best + 1), 240]


def on_ranks(ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *launch.split(), "-m", "kinoloom", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_sharded_ranks_measure_the_same_loss_even_with_more_ranks_than_windows(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    recipe, options = small_recipe(tmp_path, window_count=2), ['validation.prompts=["a", "b"]']
    on_ranks(3, "train", recipe, "output=three", *options)
    for three, one in zip(logged(tmp_path / "three"), logged(train(recipe, *options)), strict=True):
        assert three["sigmas"] == pytest.approx(one["sigmas"], rel=1e-4)
    rounds = (tmp_path / "three").glob("samples/*/")  # before the first step and after the last
    assert [len(list(each.glob("*.mp4"))) for each in rounds] == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"videos": 1}, {"videos": 3, "length": 15, "sequence": 2}])
def test_ranks_share_an_evaluation_with_no_cell_lost_or_scored_twice(tmp_path, monkeypatch, options):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run = train(small_recipe(tmp_path), "model.heads=2")
    two = json.loads(on_ranks(2, "eval", run, "--json", *(f"--{name}={value}" for name, value in options.items())))
    shutil.rmtree(run / "eval")
    one = evaluate(run, **options | {"sequence": 1})
    assert two["losses"][0]["sigmas"] == pytest.approx(one["losses"][0]["sigmas"], rel=1e-4)
    assert len(two["cells"]) == options["videos"]
    for shared, alone in zip(two["cells"], one["cells"], strict=True):
        assert shared["file"] == alone["file"]
        assert shared["scores"]["psnr"] == pytest.approx(alone["scores"]["psnr"], abs=0.1)
