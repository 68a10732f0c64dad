"""The demo's scoring, its plumbing, and with `slow` its result."""

from itertools import pairwise

import numpy as np
import pytest

import kinoloom
from kinoloom.families.nano.audio import SpectrumCodec
from kinoloom.families.nano.encoders import CosineCodec
from kinoloom.tools.demo.shapes import Motion, ObservedMotion
from kinoloom.tools.demo.sound import Event, ObservedEvent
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


def test_the_scoring_passes_a_clips_own_sound_and_another_by_chance():
    events = Event.draw(60, unseen=False)
    own = [ObservedEvent.of(event.render(), event.sound()) for event in events]
    assert all(seen.in_tune and seen.in_time for seen in own)
    for event, other in pairwise(events):
        seen = ObservedEvent.of(event.render(), other.sound())
        assert (seen.in_tune, seen.in_time) == (event.motion.colour == other.motion.colour, event.flash == other.flash)


def test_the_scoring_passes_what_nanos_codecs_keep_of_a_clip():
    picture, sound = CosineCodec(), SpectrumCodec()
    for event in Event.draw(24, unseen=True):
        pixels = picture.decode(picture(None, [event.render()])["mean"])
        seen = ObservedEvent.of(pixels, sound.decode(sound(None, [event.sound()])["mean"]))
        assert (seen.motion.colour, seen.motion.direction) == (event.motion.colour, event.motion.direction)
        assert seen.in_tune and seen.in_time


def test_the_scoring_fails_silence_hiss_and_a_picture_with_no_flash():
    (event,) = Event.draw(1, unseen=True)
    for wave in (0 * event.sound(), np.random.default_rng(0).uniform(-0.5, 0.5, event.sound().shape)):
        seen = ObservedEvent.of(event.render(), wave)
        assert (seen.in_tune, seen.click_seconds) == (False, None)
    assert not ObservedEvent.of(event.motion.render(), event.sound()).in_time


def test_the_sound_demo_is_judged_on_prompts_that_it_never_trains_on():
    seen, unseen = ({each.motion.caption for each in Event.draw(300, unseen=flag)} for flag in (False, True))
    assert (len(seen), len(unseen), len(seen | unseen)) == (24, 8, 32)


def test_a_short_sound_demo_scores_each_test(tmp_path):
    short = "train.steps=2", "train.batch=2", "sampling.steps=1", "model.blocks=1", "validation.prompts=[]"
    result = kinoloom.run_demo(*short, out=tmp_path, sound=True, clips=3, videos=1)
    assert [score["test"] for score in result["scores"]] == ["colour", "direction", "pitch", "timing", "v2a", "a2v"]


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_the_sound_demo_learns_pitch_and_timing_from_clips_with_their_own_sound(tmp_path, shuffled):
    shares = {x["test"]: x["share"] for x in kinoloom.run_demo(out=tmp_path, sound=True, shuffled=shuffled)["scores"]}
    assert shares["colour"] >= 0.9
    heard = [shares[test] for test in ("pitch", "timing", "v2a", "a2v")]
    assert max(heard) < 0.45 if shuffled else min(heard) >= 0.9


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
