"""The kill campaign: a run with stages is killed, resized and amended at random, and must equal one that never was.

`KINOLOOM_KILLS=200 pytest -m slow tests/engine/parallel/test_campaign.py -s` sets the number of kills. They are made
in a folder, and again on an object store, by ranks that share no disk and often come back with an empty one.
"""

import os
import random
import shutil
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np
import pytest

import kinoloom
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io import storage
from tests.engine.parallel.ranks import copy_on_rank0, finish, run_as_nodes, run_commands, start
from tests.io.storage.servers import moto, seaweed
from tests.support import metrics, write_clip, write_recipe

KILLS = int(os.environ.get("KINOLOOM_KILLS", "50"))
STAGES = [
    {"from_step": 4, "set": ["data.frames=[5]", "data.tasks={t2v=1, i2v=1}"]},
    {"from_step": 11, "set": ["data.frames=[9]", "train.shift=5"]},
    {"from_step": 24, "set": ["data.resolution=[64,32]", "data.tasks={t2v=1, i2v=3}", "train.micro_batch=1"]},
    {"from_step": 101, "set": ["data.resolution=[32,32]", "data.frames=[5,9]", "train.weight_decay=0.1"]},
    {"from_step": 400, "set": ["data.tasks={t2v=2, i2v=1}", "train.shift=2"]},
]


@dataclass(frozen=True)
class Version:
    """The project as its owner has it at one time."""

    captions: dict[int, str]
    """Its clips, by number."""
    batch: int = 3
    learning_rate: float = 1e-3

    def edited(self, chance, number):
        """With one change. `number` is that of a clip which there has never been."""
        some = chance.choice(sorted(self.captions))
        others = {each: text for each, text in self.captions.items() if each != some}
        return chance.choice(
            [
                replace(self, captions=self.captions | {number: f"clip {number}"}),
                replace(self, captions=others | {number: f"clip {number}"}),
                replace(self, captions=others if len(others) > 7 else self.captions),
                replace(self, captions=self.captions | {some: f"edit {number}"}),
                replace(self, batch=chance.choice([2, 3, 4, 5])),
                replace(self, learning_rate=chance.choice([2e-4, 5e-4, 1e-3])),
            ]
        )

    def write(self, folder, footage):
        """Make the project in `folder` this version, and return its recipe."""
        clips = folder / "clips"
        clips.mkdir(parents=True, exist_ok=True)
        for path in clips.iterdir():
            if int(path.stem) not in self.captions:
                path.unlink()
        for number, caption in self.captions.items():
            name = f"{number}.mp4"
            if not (footage / name).exists():
                write_clip(footage / name, number)
            if not (clips / name).exists():
                shutil.copy(footage / name, clips)
            (clips / name).with_suffix(".txt").write_text(caption)
        train = {"batch": self.batch, "learning_rate": self.learning_rate, "ema": 0.9, "micro_batch": 2}
        data = {"frames": [1], "held_out": 0.15}
        train |= {"on_change": "amend"}
        return write_recipe(folder, clips, data=data, train=train, stages=STAGES, eval={"every": 25, "window_count": 2})


def kill_one_start(recipe, run, chance, places=(), disks=None):
    """Train on some ranks until one is killed. Every other step saves, so many kills land in a save.

    For a run on a store, `places` are the overrides that put it there, and `run` is rank 0's copy of it in `disks`.
    """
    size = chance.choice([1, 2, 2, 3, 4])
    layout = f"parallel.sequence={chance.choice([1, 2]) if size % 2 == 0 else 1}"
    before, written = run.metrics.last_step(), run.stages.exists() and run.stages.stat().st_mtime_ns
    for rank in range(size if disks else 0):
        if chance.random() < 0.3:
            shutil.rmtree(disks / str(rank), ignore_errors=True)
    work = partial(run_as_nodes, disks) if disks else run_commands
    ranks = start(size, work, ("train", recipe, "train.steps=99999", layout, *places), joined=False)
    moment = chance.choices(["starting", "recording", "training"], [1, 2, 7])[0]
    while moment != "starting":
        assert ranks[0].is_alive()
        recorded = run.stages.exists() and run.stages.stat().st_mtime_ns != written
        if recorded and (moment == "recording" or run.metrics.last_step() > before):
            break
        time.sleep(0.002)
    time.sleep(chance.random() * (0.01 if moment == "recording" else 0.6))
    chance.choice(ranks).kill()
    time.sleep(chance.random() * 0.1)
    assert all(code in (None, 1, -9) for code in finish(ranks, 0))


@pytest.mark.slow
def test_kills_resizes_and_amendments_at_random_moments_change_no_sample(tmp_path):
    campaign(tmp_path)


@pytest.mark.slow
def test_nor_do_they_on_a_store(tmp_path, monkeypatch):
    monkeypatch.setenv("KINOLOOM_DISK_CACHE", str(tmp_path / "desk"))
    with seaweed(tmp_path / "weed") if "WEED" in os.environ else moto() as store:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        campaign(tmp_path, f"{store.url}/campaign")


def campaign(tmp_path, url=None):
    chance, numbers, footage = random.Random(0), count(10), tmp_path / "footage"
    run, version, in_saves = Run(tmp_path / "killed/runs/recipe"), Version({n: f"clip {n}" for n in range(10)}), 0
    output, places, disks = run.folder, [], None
    if url:
        output, places, disks = f"{url}/run", [f"output={url}/run", f"cache.path={url}/cache"], tmp_path / "disks"
        run = Run(copy_on_rank0(output, disks))
    saved_under = {}  # by step, the version under which the run came to save it
    for _ in range(KILLS):
        if chance.random() < 0.4:
            version = version.edited(chance, next(numbers))
        kill_one_start(version.write(tmp_path / "killed", footage), run, chance, places, disks)
        checkpoints = Run.at(output).checkpoints
        steps = checkpoints.steps()
        saved_under.setdefault(max(steps, default=0), version)
        in_saves += len(storage.names_in(checkpoints.location) - {"owner.json"}) > len(steps)
    recipe, last = version.write(tmp_path / "killed", footage), max(run.metrics.last_step(), *saved_under, 25) + 1
    run = Run(kinoloom.train(recipe, f"train.steps={last}", *places))
    saved_under[last] = version

    ends = {step: each for step, each in saved_under.items() if step}
    for (step, each), following in zip(ends.items(), [*list(ends.values())[1:], None], strict=True):
        if each != following:
            unbroken = kinoloom.train(each.write(tmp_path / "unbroken", footage), f"train.steps={step}")
    amendments = run.stages.read_text().count('"amended": true')
    print(f"{last} steps and {amendments} amendments; {in_saves} of {KILLS} kills left a half-written checkpoint")
    assert amendments > 0
    assert in_saves > 0 or KILLS < 50
    keys = "step", "epoch", "task", "samples", "learning_rate"
    assert metrics(run.folder, *keys) == metrics(unbroken, *keys)
    np.testing.assert_allclose(metrics(run.folder, "loss"), metrics(unbroken, "loss"), rtol=1e-2)
    losses = (
        [loss for (each,) in metrics(folder, "sample_losses") for loss in each] for folder in (run.folder, unbroken)
    )
    np.testing.assert_allclose(*losses, rtol=1.1e-2)  # the log rounds these to four digits
    for step, clips in metrics(run.folder, "step", "samples")[:: max(last // 60, 1)]:
        assert [
            each["id"] for each in kinoloom.plan(recipe, "train.steps=99999", *places, step=step)["samples"]
        ] == clips
