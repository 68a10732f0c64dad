"""Loading with spawned workers, as on Windows and macOS, whatever system runs the tests."""

import pickle
import subprocess
import sys
import threading
from importlib import import_module

import pytest
import torch

import kinoloom
from kinoloom.core import workers
from kinoloom.data.index.scanner import isolation
from kinoloom.engine.training import feed
from kinoloom.families import FAMILIES
from tests.support import metrics, write_clips, write_recipe

FETCHING = """
import pickle, sys
[(draw, fetched, damage)] = pickle.load(sys.stdin.buffer)((1, [0]))
print(draw.example.clip, len(fetched.pixels), sorted({"torch", "diffusers", "transformers"} & set(sys.modules)))
"""


@pytest.fixture(autouse=True)
def _spawning(monkeypatch):
    for module in (workers, isolation):
        monkeypatch.setattr(module, "PROCESSES", workers.Spawning())
    monkeypatch.setattr(isolation, "cores", lambda: 1)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "nano" else pytest.mark.slow) for name in FAMILIES.names()]
)
def test_a_worker_finds_the_cache_without_importing_torch(tmp_path, monkeypatch, family):
    """With CUDA's libraries, torch would cost each worker seconds, and gigabytes of Windows' paging file."""
    ordered_map, sent = feed.ordered_map, []

    def noting(function, *arguments, **options):
        sent.append(pickle.dumps(function))
        return ordered_map(function, *arguments, **options)

    monkeypatch.setattr(feed, "ordered_map", noting)
    model = {} if family == "nano" else import_module(f"tests.miniatures.{family}").make(tmp_path / "model")
    clips = write_clips(tmp_path / "clips", 1)
    kinoloom.train(write_recipe(tmp_path, clips, data={"fps": 24}, model=model, train={"steps": 1}))
    worker = subprocess.run([sys.executable, "-c", FETCHING], input=sent[0], capture_output=True)
    assert worker.stdout.decode().strip() == "0.mp4 0 []", worker.stderr.decode()


@pytest.mark.slow
def test_a_data_set_passed_from_python_reaches_the_workers(tmp_path):
    class Noise:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {"pixel_values": torch.rand(3, 9, 32, 32) * 2 - 1, "text": f"noise {index}"}

    recipe = write_recipe(tmp_path, kinoloom.as_source(Noise()), train={"steps": 2}, cache={"mode": "off"})
    alone, helped = (
        kinoloom.train(recipe, f"cache.workers={count}", f"output={tmp_path / str(count)}") for count in (0, 1)
    )
    assert metrics(alone, "samples", "loss") == metrics(helped, "samples", "loss")


def test_a_data_set_that_cannot_be_copied_is_named(tmp_path):
    with pytest.raises(kinoloom.InputError, match=r"cannot be copied to a worker process.*module:object"):
        kinoloom.scan(write_recipe(tmp_path, kinoloom.as_source([{"text": threading.Lock()}] * 9)))
