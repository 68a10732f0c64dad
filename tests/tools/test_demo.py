"""The demo's scoring, its plumbing, and with `slow` its result."""

import numpy as np
import pytest

import kinoloom
from kinoloom.tools.demo.shapes import Motion, ObservedMotion
from kinoloom.tools.demo.tasks import TASK_TESTS, from_both_cameras, views_agree

MOTIONS = [Motion.draw(np.random.default_rng(seed)) for seed in range(200)]


@pytest.mark.parametrize("task", TASK_TESTS)
def test_the_scoring_passes_the_right_clip_and_seldom_another(task):
    seen, passes = [ObservedMotion.of(motion.render()) for motion in MOTIONS], TASK_TESTS[task].passes
    assert all(map(passes, seen, MOTIONS))
    assert np.mean(list(map(passes, seen[1:], MOTIONS))) < 0.2


def test_the_scoring_fails_noise_and_a_shape_at_rest():
    noise = np.random.default_rng(0).integers(256, size=(9, 32, 32, 3), dtype=np.uint8)
    assert ObservedMotion.of(noise).direction is None
    assert ObservedMotion.of(MOTIONS[0].render()[[0] * 9]).direction is None


def test_views_agree_only_with_their_own_partner():
    lefts, rights = zip(*(map(ObservedMotion.of, from_both_cameras(motion)) for motion in MOTIONS), strict=True)
    assert all(map(views_agree, lefts, rights))
    assert not any(map(views_agree, lefts, lefts))
    assert np.mean(list(map(views_agree, lefts[1:], rights))) < 0.1


@pytest.mark.parametrize(("tasks", "tests"), [("t2v", 2), ("all", 17)])
def test_a_short_demo_leaves_a_run_with_a_report(tmp_path, tasks, tests):
    short = "train.steps=2", "train.batch=2", "sampling.steps=1", "model.blocks=1"
    result = kinoloom.run_demo(*short, out=tmp_path, tasks=tasks, clips=3, videos=2)
    assert len(result["scores"]) == tests
    assert "eval/demo/t2v-2-00.mp4" in (tmp_path / result["report"]).read_text()


@pytest.mark.slow
def test_the_demo_learns_and_its_checkpoints_fall_in_order(tmp_path):
    result = kinoloom.run_demo(out=tmp_path)
    untrained, early, middle, late = (score["share"] for score in result["scores"])
    assert untrained < 0.15
    assert early < middle <= late
    assert late >= 0.9


@pytest.mark.slow
def test_the_8_bit_optimizer_still_learns_the_demo(tmp_path):
    assert kinoloom.run_demo("train.optimizer=adamw8bit", out=tmp_path)["scores"][-1]["share"] >= 0.9


@pytest.mark.slow
def test_a_lora_over_fp8_weights_learns_what_they_did_not_know(tmp_path):
    base = kinoloom.run_demo("train.steps=100", out=tmp_path / "base")["run"]
    scores = kinoloom.run_demo(f"model.path={base}", "lora.rank=32", "train.fp8=true", out=tmp_path / "lora")["scores"]
    assert scores[0]["share"] < 0.15
    assert scores[-1]["share"] >= 0.9
