"""A run whose folder, cache and clips are all on an object store, trained by nodes that share no disk."""

import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import kinoloom
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.checkpoint import status
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io import storage
from kinoloom.io.storage import retries
from tests.engine.parallel.ranks import finish, run_as_nodes, start
from tests.support import metrics, write_clip, write_clips, write_recipe


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Call it with a name to move this process to that node's disk."""
    monkeypatch.setattr(status, "SILENCE_SECONDS", 8)
    return lambda name: monkeypatch.setenv("KINOLOOM_DISK_CACHE", str(tmp_path / name))


def on_nodes(disks, *commands):
    with (disks.parent / f"{os.environ['RANK']}.log").open("a") as sys.stderr:
        run_as_nodes(disks, *commands)


def stored_recipe(folder, url, *, packed=True, **tables):
    clips = write_clips(folder / "clips", 8)
    source = kinoloom.pack(str(clips), f"{url}/shards", shard_clips=2) if packed else clips
    train = {"batch": 2, "optimizer": "adamw", "check_memory": False} | tables.pop("train", {})
    model = {"family": "nano", "blocks": 1, "heads": 1}
    places = {"output": f"{url}/runs/walk", "cache": {"path": f"{url}/cache"}}
    return write_recipe(folder, source, model=model, train=train, **places, **tables)


def assert_as_on_one_disk(recipe, run, tolerance):
    local = kinoloom.train(recipe, f"train.steps={len(metrics(run))}", "output=runs/local", "cache.path=local")
    assert metrics(run, "step", "samples") == metrics(local, "step", "samples")
    np.testing.assert_allclose(metrics(run, "loss"), metrics(local, "loss"), rtol=tolerance)


@pytest.mark.slow
def test_a_run_goes_on_from_an_empty_disk_and_encodes_nothing_again(gate, node, tmp_path, capsys):
    node("first")
    recipe = stored_recipe(tmp_path, gate.store.url, packed=False, train={"steps": 2})
    kinoloom.train(recipe)
    node("second")
    assert kinoloom.fill_cache(recipe)["encoded"] == {"latents": 0, "text": 0}
    run = kinoloom.train(recipe, "train.steps=3")
    assert "Steps 3 to 3" in capsys.readouterr().err
    assert run.is_relative_to(tmp_path / "second")
    assert not list(tmp_path.rglob("*.distcp"))
    assert_as_on_one_disk(recipe, run, tolerance=0)


@pytest.mark.slow
def test_a_run_on_a_store_is_amended_from_one_disk_and_goes_on_from_another(gate, node, tmp_path):
    node("first")
    recipe = stored_recipe(tmp_path, gate.store.url, packed=False, train={"steps": 2})
    kinoloom.train(recipe)
    node("second")
    write_clip(tmp_path / "clips/0-new.mp4", 20, "new")
    kinoloom.train(recipe, "train.on_change=amend", "train.batch=1", "train.steps=4")
    node("first")  # whose copy is of the run before the amendment
    logged = metrics(kinoloom.train(recipe, "train.batch=1", "train.steps=7"), "step", "samples")
    assert len({clip for _, clips in logged for clip in clips}) == 9
    node("third")
    for step, clips in logged[1::3]:
        assert [each["id"] for each in kinoloom.plan(recipe, "train.batch=1", step=step)["samples"]] == clips


@pytest.mark.slow
def test_on_moto(s3, node, tmp_path):
    check_two_nodes(f"{s3.url}/two-nodes", node, tmp_path)


@pytest.mark.store
def test_on_seaweedfs(seaweed_server, node, tmp_path, monkeypatch):
    for name, value in seaweed_server.env.items():
        monkeypatch.setenv(name, value)
    check_two_nodes(f"{seaweed_server.url}/two-nodes", node, tmp_path)


def check_two_nodes(url, node, tmp_path):
    """Rank 0's node dies and comes back with an empty disk. Then a third machine uses the run, by its URL alone."""
    node("desk")
    tables = {"validation": {"prompts": ["a", "b"], "every": 9999, "at_start": False}, "data": {"held_out": 0.5}}
    recipe = stored_recipe(tmp_path, url, train={"steps": 9999, "save_every": 3}, **tables)
    disks, run = tmp_path / "disks", f"{url}/runs/walk"

    def wait_for(ranks, condition):
        while not (storage.names_in(run) >= {"run.json"} and condition(kinoloom.status(run))):
            assert ranks[0].is_alive(), (tmp_path / "0.log").read_text()
            time.sleep(0.2)

    ranks = start(2, on_nodes, disks, ("train", recipe), joined=False)
    wait_for(ranks, lambda now: now["checkpoint"])
    with pytest.raises(kinoloom.InputError, match="is training"):
        kinoloom.train(recipe)
    os.kill(ranks[0].pid, signal.SIGKILL)
    assert finish(ranks) == [-9, 1]
    killed = kinoloom.status(run)
    assert (killed["state"], killed["killed"]) == ("failed", True)

    shutil.rmtree(disks / "0")
    ranks = start(2, on_nodes, disks, ("train", recipe), joined=False)
    wait_for(ranks, lambda now: now["state"] == "running" and now["stepped"])
    kinoloom.ask(run, "sample")
    kinoloom.ask(run, "stop")
    assert finish(ranks) == [0, 0]
    stopped = kinoloom.status(run)
    assert int(re.findall(r"Steps (\d+) to", (tmp_path / "0.log").read_text())[-1]) > killed["checkpoint"]["step"]
    assert (stopped["state"], stopped["checkpoint"]["step"]) == ("stopped", stopped["step"])

    assert finish(start(2, on_nodes, disks, ("eval", run, "--videos", 2))) == [0, 0]
    node("laptop")
    page = kinoloom.write_report(run)
    assert sorted(each.name for each in page.parent.glob("samples/*/*.mp4")) == ["0000.mp4", "0001.mp4"]
    assert len(list(page.parent.glob("eval/held-out/step-*/*.mp4"))) == 2
    assert kinoloom.sample(run, prompt="a", out=tmp_path / "a.mp4")[0].exists()
    exported = kinoloom.export_weights(stopped["checkpoint"]["location"], format="native", out=tmp_path / "export")
    assert (exported["step"], exported["checked"]) == (stopped["step"], True)
    assert [step for (step,) in metrics(page.parent, "step")] == list(range(1, stopped["step"] + 1))
    assert_as_on_one_disk(recipe, page.parent, tolerance=1e-2)


@pytest.mark.slow
def test_a_store_that_goes_away_for_longer_than_its_retries_does_not_end_the_run(gate, node, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_LONGEST_WAIT_SECONDS", 0.05)

    class Outage(kinoloom.Callback):
        def on_step(self, metrics):
            gate.closed |= metrics["step"] == 2

    def waited(self, *arguments, lasts=retries._Patience.lasts, tries=[]):  # noqa: B006
        tries.append(None)
        gate.closed &= len(tries) < 30
        return lasts(self, *arguments)

    node("only")
    monkeypatch.setattr(retries._Patience, "lasts", waited)
    recipe = stored_recipe(tmp_path, gate.store.url)
    assert Run(kinoloom.train(recipe, callbacks=[Outage()])).checkpoints.steps() == [2, 4]
    assert kinoloom.status(f"{gate.store.url}/runs/walk")["state"] == "finished"


@pytest.mark.slow
def test_a_part_of_the_cache_waits_for_its_store_too(gate, node, tmp_path, monkeypatch):
    def keep_in_an_outage(*arguments, keep=Cache.keep):
        gate.closed |= not tries
        keep(*arguments)

    def waited(self, *arguments, lasts=retries._Patience.lasts):
        tries.append(None)
        gate.closed &= len(tries) < 30
        return lasts(self, *arguments)

    tries = []
    node("only")
    monkeypatch.setattr(retries, "_LONGEST_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(retries._Patience, "lasts", waited)
    monkeypatch.setattr(Cache, "keep", keep_in_an_outage)
    filled = kinoloom.fill_cache(stored_recipe(tmp_path, gate.store.url, packed=False), part="1/2")
    assert len(tries) >= 30 and filled["encoded"]["latents"] == 4


@pytest.mark.slow
def test_runs_start_from_one_on_a_store_and_a_folder_can_be_copied_there(s3, node, tmp_path):
    url = f"{s3.url}/lineage"
    node("first")
    recipe = stored_recipe(tmp_path, url, packed=False, lora={"rank": 2, "export": "native"})
    first = s3.upload(kinoloom.train(recipe, "output=runs/local", "train.steps=2"), "lineage/runs/walk")
    assert len(metrics(kinoloom.train(recipe))) == 4
    node("second")
    over = f"output={url}/runs/over", f"model.path={first}", "lora.rank=1"
    kinoloom.train(recipe, *over, "train.steps=2")
    storage.remove(first)
    node("third")
    assert len(metrics(kinoloom.train(recipe, *over))) == 4
    branch = f"output={url}/runs/branch", f"train.branch_from={url}/runs/over/checkpoints/step-00000002"
    node("fourth")
    branched = kinoloom.train(recipe, *branch, "lora.rank=1", "train.steps=3")
    assert (len(metrics(branched)), len(list(branched.glob("inherited/*/layer.json")))) == (3, 1)
    assert Run.at(f"{url}/runs/over").exported_steps() == [2, 4]


@pytest.mark.slow
def test_the_cache_commands_take_a_store(gate, node, tmp_path):
    node("first")
    recipe, url = stored_recipe(tmp_path, gate.store.url, packed=False), f"{gate.store.url}/cache"
    kinoloom.fill_cache(recipe)
    entries = kinoloom.list_cache(url)["entries"]
    key = next(each["key"] for each in entries if each.get("file") == "0.mp4")
    place = f"{url}/cache/{key[:2]}/{key}.safetensors"
    storage.put_bytes(place, storage.read_bytes(place)[:-4] + b"rot!")
    assert kinoloom.verify_cache(url, remove=True) == {"sound": len(entries) - 1, "removed": [key]}
    assert kinoloom.fill_cache(recipe)["encoded"] == {"latents": 1, "text": 0}
    Path(tmp_path / "clips/0.mp4").unlink()
    assert key in kinoloom.prune_cache(recipe, "output=runs/other")["removed"]
    assert key not in [each["key"] for each in kinoloom.list_cache(recipe)["entries"]]
