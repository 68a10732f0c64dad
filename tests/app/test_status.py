"""`kinoloom status` and `kinoloom ask`."""

import json
import socket
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import kinoloom
from kinoloom.app.cli import main
from kinoloom.engine.checkpoint import status
from kinoloom.engine.checkpoint.heartbeat import Heartbeat
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.status import Status
from tests.support import write_clips, write_recipe


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setattr(status, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(status, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(Run.is_locked, "__defaults__", (0,))


def test_a_job_saves_samples_and_stops_when_asked(tmp_path):
    train = {"steps": 500, "batch": 1, "save_every": 500, "optimizer": "adamw", "check_memory": False}
    model, validation = {"family": "nano", "blocks": 1, "heads": 1}, {"prompts": ["a"], "at_start": False}
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 2), model=model, train=train, validation=validation)
    run, seen = Run(tmp_path / "runs/recipe"), []

    class Asking(kinoloom.Callback):
        def on_step(self, metrics):
            if request := {1: "save", 2: "sample", 3: "stop"}.get(metrics["step"]):
                kinoloom.ask(run.folder, request)
                while (run.folder / "requests" / request).exists() or Status.read(run).step < metrics["step"]:
                    time.sleep(0.01)
                time.sleep(0.05)
                seen.append(kinoloom.status(run.folder))

    kinoloom.train(recipe, callbacks=[Asking()])
    assert [(each["state"], each["phase"], each["step"]) for each in seen] == [
        ("running", "train", n) for n in (1, 2, 3)
    ]
    assert seen[-1]["seconds_left"] > 497 * 0.05
    assert run.checkpoints.steps() == [2, 4]
    assert [each.name for each in run.samples.iterdir()] == ["step-00000003"]
    stopped = kinoloom.status(run.folder)
    assert (stopped["state"], stopped["step"], stopped["checkpoint"]["step"]) == ("stopped", 4, 4)

    with pytest.raises(kinoloom.InputError):
        kinoloom.train(recipe, "seed=1")
    assert kinoloom.status(run.folder) == stopped
    with pytest.raises(kinoloom.InputError, match="has stopped"):
        kinoloom.ask(run.folder, "save")
    (run.folder / "status.json").unlink()  # as in a run of the first release
    assert kinoloom.status(run.folder)["state"] == "stopped"


@pytest.mark.slow
def test_a_job_that_is_filling_its_cache_stops_at_once(tmp_path, monkeypatch):
    from kinoloom.engine.cache.cache import Cache

    recipe, run, keep = (
        write_recipe(tmp_path, write_clips(tmp_path / "clips", 6)),
        Run(tmp_path / "runs/recipe"),
        Cache.keep,
    )

    def keep_and_ask(*arguments):
        keep(*arguments)
        kinoloom.ask(run.folder, "stop")
        while not Status.read(run).stopping:
            time.sleep(0.01)

    monkeypatch.setattr(Cache, "keep", keep_and_ask)
    kinoloom.train(recipe)
    stopped = kinoloom.status(run.folder)
    assert (stopped["state"], stopped["phase"], stopped["step"]) == ("stopped", "cache", 0)
    assert 1 <= len(kinoloom.list_cache(recipe)["entries"]) <= 3


def test_a_folder_that_another_node_cannot_see_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("kinoloom.engine.checkpoint.heartbeat._SEEN_SECONDS", 0)
    rank1 = SimpleNamespace(rank=1, on_rank0=lambda work: "job")
    with pytest.raises(kinoloom.InputError, match="does not see what rank 0 writes"):
        Heartbeat(Run(tmp_path)).check_seen(rank1)
    Status("job", "head").write(Run(tmp_path))
    Heartbeat(Run(tmp_path)).check_seen(rank1)


def test_an_error_is_kept_with_its_phase_and_without_secrets(tmp_path, capsys):
    heartbeat = Heartbeat(Run(tmp_path))
    with pytest.raises(ValueError, match="bad"), heartbeat.held(), heartbeat.during("cache"):
        raise ValueError("bad https://host/a?token=secret")
    main(["status", str(tmp_path), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["state"], found["phase"], found["killed"]) == ("failed", "cache", False)
    assert "secret" not in (tmp_path / "status.json").read_text()
    main(["status", str(tmp_path)])
    assert "ValueError: bad" in capsys.readouterr().out


@pytest.mark.parametrize("host", [socket.gethostname(), "elsewhere"])
def test_a_job_that_is_gone_is_killed_however_fresh_its_status(tmp_path, host):
    Status("job", host, updated=time.time() + 3600).write(Run(tmp_path))
    found = kinoloom.status(tmp_path)
    assert (found["state"], found["killed"]) == ("failed", True)


def test_a_job_on_a_machine_whose_clock_is_behind_is_running(tmp_path, monkeypatch):
    monkeypatch.setattr(status, "BEAT_SECONDS", 0.15)
    write = Status.write
    monkeypatch.setattr(
        Status, "write", lambda self, run: write(replace(self, host="far", updated=self.updated - 999), run)
    )
    with Heartbeat(Run(tmp_path)).held():
        assert kinoloom.status(tmp_path)["state"] == "running"
        with pytest.raises(kinoloom.InputError, match="no validation prompts"):
            kinoloom.ask(tmp_path, "sample")


def test_a_request_left_for_an_earlier_job_is_dropped(tmp_path):
    status.leave_request(Run(tmp_path), "earlier", "stop")
    assert status.collect_requests(Run(tmp_path), "later") == set()


def test_a_job_that_was_taken_over_ends_and_leaves_the_status_to_the_other(tmp_path, monkeypatch):
    monkeypatch.setenv("KINOLOOM_DISK_CACHE", str(tmp_path))
    heartbeat = Heartbeat(run := Run.at(f"memory://{tmp_path.name}/run"))

    def train():
        with heartbeat.held():
            for _ in range(500):
                Status("other", "elsewhere").write(run)
                time.sleep(0.01)
                heartbeat.take_requests()

    with pytest.raises(kinoloom.KinoloomError, match="elsewhere has taken over"):
        train()
    assert Status.read(run).job == "other"


def test_a_folder_that_is_no_run_is_refused_and_left_alone(tmp_path):
    with pytest.raises(kinoloom.InputError, match="not a run folder"):
        kinoloom.status(tmp_path / "absent")
    assert not list(tmp_path.iterdir())


def test_status_imports_no_torch(tmp_path):
    Status("job", "host", state="finished").write(Run(tmp_path))
    code = "import sys; from kinoloom.app.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "status", tmp_path], check=True)
