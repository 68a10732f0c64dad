"""How long `plan` says that a job takes."""

import time
from collections import Counter

import pytest
import torch

import kinoloom
from benchmarks.models import random_model, recipe_of
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.commands.plan import show
from kinoloom.app.recipe import load_recipe
from kinoloom.app.runs import training
from kinoloom.core.gpus import gpu_named, peak_flops
from kinoloom.core.workers import Ranks
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.forecast import stopwatch
from kinoloom.engine.forecast.duration import Work, estimate, steps_by_shape
from kinoloom.engine.forecast.workload import ONE_FORWARD, Workload
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.nano.network import NanoNetwork
from tests.support import metrics, write_clip, write_recipe


@pytest.fixture
def recipe(tmp_path):
    """Clips of two lengths, in two stages, with a held-out loss and a validation video."""
    for number in range(6):
        write_clip(tmp_path / f"clips/{number}.mp4", number, f"clip {number}", frames=5 if number % 2 else 9)
    return write_recipe(
        tmp_path,
        "clips",
        data={"frames": [5, 9], "held_out": 0.2},
        train={"steps": 8, "batch": 3, "micro_batch": 1},
        cache={"workers": 0},
        validation={"prompts": ["a cat"], "steps": 2, "every": 4},
        eval={"sigmas": [0.5]},
        stages=[{"from_step": 7, "set": ["train.batch=1"]}],
    )


@pytest.mark.parametrize(
    ("name", "meant"),
    [("h100", "H100"), ("H100-PCIe", "H100 PCIe"), ("4090", "RTX 4090"), ("NVIDIA GeForce RTX 5070 Ti", "RTX 5070 Ti")],
)
def test_a_gpu_is_known_by_the_names_that_people_use(name, meant):
    assert gpu_named(name).name == meant
    assert peak_flops("NVIDIA RTX A1000") is peak_flops("NVIDIA GeForce RTX 4090 Laptop GPU") is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpu": "T4"}, "choose from A100, .* or use --measure"),
        ({"gpu": "H100", "measure": True}, "--measure times one rank of this machine; leave out --gpu"),
        ({"ranks": 2, "measure": True}, "leave out --ranks"),
        ({"gpu": "H100", "step": 1}, "give one of them"),
    ],
)
def test_flags_that_cannot_be_met_are_refused(recipe, flags, message):
    with pytest.raises(kinoloom.InputError, match=message):
        kinoloom.plan(recipe, **flags)


def test_a_long_runs_shapes_are_in_the_proportions_of_its_windows(recipe):
    settings = load_recipe(recipe, ["stages=[]"])
    family = family_of(settings)
    draws = draws_of(settings, family, Ranks())
    shapes = steps_by_shape(Workload.of(draws, family, None, ONE_FORWARD), draws, range(1, 200_001))
    windows = Counter(draws.at(step, slot).example.spec.frames for step in range(1, 8) for slot in range(3))
    expected = {frames: 200_000 * count / 21 for frames, count in windows.items()}
    assert {each.frames: steps for each, steps in shapes.items()} == pytest.approx(expected, rel=0.2)


@pytest.mark.slow
def test_the_measurement_counts_the_work_that_the_run_then_does(recipe, monkeypatch):
    """The clock advances by the frames that are encoded, and by the square of those that the network gets."""
    spent = {"cache": 0.0, "train": 0.0, "validation": 0.0}
    encode, forward = Encoders.encode_many, NanoNetwork.forward_streams

    def encoding(self, requests, inputs):
        spent["cache"] += sum(1 + sum(len(each.frames) for each in request.slices) for request in requests)
        return encode(self, requests, inputs)

    def running(self, noisy, *args, **kwargs):
        if type(video := noisy["video"]) is torch.Tensor:  # and not a trace's
            spent["train" if self.training else "validation"] += len(video) * video.shape[3] ** 2
        return forward(self, noisy, *args, **kwargs)

    monkeypatch.setattr(Encoders, "encode_many", encoding)
    monkeypatch.setattr(NanoNetwork, "forward_streams", running)
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: sum(spent.values()))
    result = kinoloom.plan(recipe, measure=True)
    assert "Time on this machine" in show(result)
    monkeypatch.setattr(training, "check_step_memory", lambda *_: None)  # it is no part of the steps
    spent.update(dict.fromkeys(spent, 0))
    kinoloom.train(recipe)
    for phase, seconds in spent.items():
        assert result["time"][f"{phase}_seconds"] == pytest.approx(seconds, rel=0.2), phase


@pytest.mark.slow
def test_a_named_gpu_gives_its_memory_and_an_estimate(recipe):
    result = kinoloom.plan(recipe, "stages=[]", gpu="4090")
    assert (result["memory"], result["time"]["gpu"], result["time"]["steps"]) == (24, "RTX 4090", 8)
    assert result["time"]["train_seconds"] > result["time"]["validation_seconds"] > 0
    print(show(result))
    assert "Time on 1 RTX 4090, an estimate" in show(result)


@pytest.mark.slow
def test_the_estimate_gives_the_steps_that_were_timed_on_an_h100(tmp_path):
    video = Workload(random_model("wan", tmp_path), LoraSettings(), frozenset({"t2v"}), (832, 480), 81)
    recipe = recipe_of(video, checkpointing="offload", batch=1)
    work = Work([], [(recipe.train, {video: 1})], {})
    assert estimate(work, recipe, video, 40, gpu_named("H100"), 1).train_seconds == pytest.approx(14.49, rel=0.05)


@pytest.mark.slow
def test_a_run_takes_within_a_fifth_of_what_was_measured(recipe, monkeypatch):
    """In CPU time, which other programs on the machine do not move."""
    longer = "stages=[]", "train.steps=60", "train.batch=4", "data.resolution=[128,128]", "validation.prompts=[]"
    longer += ("train.save_every=250",)
    monkeypatch.setattr(stopwatch, "perf_counter", time.process_time)
    planned = kinoloom.plan(recipe, *longer, measure=True)["time"]
    began = time.process_time()
    assert len(metrics(kinoloom.train(recipe, *longer))) == 60
    seconds = time.process_time() - began
    print(planned, seconds)
    assert sum(each for key, each in planned.items() if key.endswith("_seconds")) == pytest.approx(seconds, rel=0.2)
