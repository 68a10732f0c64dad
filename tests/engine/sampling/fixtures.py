"""Runs that the tests of `sample` and `eval` share. Each is trained once, however many packages import it."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

import kinoloom
from kinoloom.app.runs.trained import Trained
from kinoloom.engine.sampling.sampler import Sampler
from tests.support import write_clip, write_manifest, write_recipe

MODEL = {"blocks": 1, "heads": 1}
TRAIN = {"optimizer": "adamw"}
CAMERAS = ("front", "rear")

_SAMPLERS = {}


@cache
def _every_task(base):
    folder = base / "every-task"
    data = {"held_out": 0.4, "tasks": dict.fromkeys(("t2v", "i2v", "control", "extend"), 1), "resolution": [32, 32]}
    source = write_manifest(folder / "clips", 8)
    model = MODEL | {"heads": 4}  # nano's first three heads begin by attending to neighbours, and miss the prompt
    return kinoloom.train(write_recipe(folder, source, data=data, model=model, train=TRAIN, eval={"window_count": 5}))


@cache
def _rig(base):
    folder = base / "rig"
    for number, camera in enumerate(CAMERAS):
        write_clip(folder / "clips" / "videos" / camera / "a.mp4", number, frames=22)
        write_clip(folder / "clips" / "control_input_hdmap_bbox" / camera / "a.mp4", 10 + number, frames=22)
    data = {
        "rig": [{"name": name, "id": place, "prefix": f"From the {name}."} for place, name in enumerate(CAMERAS)],
        "view_prefixes": True,
        "context_frames": 1,
        "default_caption": "a road",
        "tasks": {"control": 1},
    }
    recipe = write_recipe(folder, folder / "clips", data=data, model=MODEL, train=TRAIN, lora={"rank": 2})
    return kinoloom.train(recipe)


@pytest.fixture
def loaded_once(monkeypatch):
    """Loading a network takes most of a test's time, so each is kept for the next test."""
    load = Trained.sampler

    def sampler(trained, world, settings, encoders, **options):
        key = (trained.run, trained.step, *options.items())
        if key not in _SAMPLERS:
            _SAMPLERS[key] = load(trained, world, settings, encoders, **options)
        return replace(_SAMPLERS[key], settings=settings, encoders=encoders)

    monkeypatch.setattr(Trained, "sampler", sampler)


@pytest.fixture
def run(tmp_path_factory, loaded_once):
    """Checkpoints at steps 2 and 4, with three of eight clips held out."""
    return _every_task(tmp_path_factory.getbasetemp())


@pytest.fixture
def rig(tmp_path_factory):
    """A LoRA on two cameras with map controls, and nothing held out."""
    return _rig(tmp_path_factory.getbasetemp())


@pytest.fixture
def no_model(run, rig, monkeypatch):
    monkeypatch.setattr(Trained, "sampler", lambda *args, **options: pytest.fail("A model was loaded."))


@pytest.fixture
def seen(monkeypatch):
    """What the solver was given for each video or chunk, with `latents`, what it made of that."""
    calls, denoise = [], Sampler.denoise_streams

    def spy(self, batch, sigma_max=1.0):
        results = denoise(self, batch, sigma_max)
        calls.extend(
            SimpleNamespace(**vars(each), latents=latents, batch=len(batch), sigma_max=sigma_max)
            for each, latents in zip(batch, results["video"], strict=True)
        )
        return results

    monkeypatch.setattr(Sampler, "denoise_streams", spy)
    return calls
