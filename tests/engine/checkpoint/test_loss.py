"""A store that fails or vanishes costs no checkpoint and no line of the log."""

import errno
import pickle
import shutil

import pytest
from botocore.exceptions import ClientError
from fsspec.implementations.local import LocalFileSystem
from s3fs import S3FileSystem

import kinoloom
from kinoloom.app.runs.training import TrainingRun
from kinoloom.data.index.table import Index
from kinoloom.engine.checkpoint.log import Log
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.training.trainer import Trainer
from kinoloom.io import storage
from tests.support import metrics, write_clip


def test_a_listing_that_fails_is_not_an_empty_one(recipe, s3, monkeypatch, capsys):
    store = f"train.checkpoints={s3.url}/listing"
    run = kinoloom.train(recipe, store)
    logged, listing, failures = metrics(run), S3FileSystem._iterdir, []

    def failing(self, *args, **kwargs):
        if failures and failures.pop():
            answer = {"Error": {"Code": "SlowDown"}, "ResponseMetadata": {"HTTPStatusCode": 503}}
            raise ClientError(answer, "ListObjectsV2")
        return listing(self, *args, **kwargs)

    monkeypatch.setattr(S3FileSystem, "_iterdir", failing)
    failures += [True] * 99
    with pytest.raises(kinoloom.KinoloomError, match="did not answer"):
        kinoloom.train(recipe, store, "train.steps=3")
    failures[:] = [False, False, False, False, True] * 99  # the first call fails, and every fifth
    kinoloom.train(recipe, store, "train.steps=3")
    assert "Steps 3 to 3" in capsys.readouterr().err
    assert metrics(run)[:2] == logged
    assert Run(run).checkpoints.committed() == [3]


@pytest.mark.parametrize("first_release", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("store", ["disk", "runs/recipe/checkpoints"])
def test_a_run_that_has_saved_never_starts_again(recipe, tmp_path, store, first_release):
    where = ["train.checkpoints=disk"] if store == "disk" else []
    run = kinoloom.train(recipe, *where, "train.steps=1")
    logged = metrics(run)
    if first_release:
        (run / "saves.json").unlink()
    shutil.move(tmp_path / store, tmp_path / "unmounted")
    with pytest.raises(kinoloom.InputError, match=r"has saved checkpoints, but .* holds none of them"):
        kinoloom.train(recipe, *where)
    shutil.move(tmp_path / "unmounted", tmp_path / store)
    assert metrics(run) == logged


@pytest.mark.slow
def test_a_run_that_never_saved_starts_again_and_frees_its_store(recipe, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *_: 1 / 0)
        for output in ("output=runs/first", "output=runs/second"):
            with pytest.raises(ZeroDivisionError):
                kinoloom.train(recipe, "train.checkpoints=store", output)
    assert len(metrics(kinoloom.train(recipe, "train.checkpoints=store", "output=runs/first"))) == 2


def test_a_denied_read_is_not_damage(recipe, monkeypatch):
    run = kinoloom.train(recipe, "train.keep=2")

    def denying(call, name):
        def denied(*args, **kwargs):
            if any(str(each).endswith(f"00002/{name}") for each in args):
                raise PermissionError(errno.EACCES, "Permission denied")
            return call(*args, **kwargs)

        return denied

    calls = [(storage.objects, "_fetch", "checkpoint.json"), (LocalFileSystem, "_open", "__0_0.distcp")]
    for owner, call, name in calls:
        with monkeypatch.context() as patch:
            patch.setattr(owner, call, denying(getattr(owner, call), name))
            patch.setattr(LocalFileSystem, "info", denying(LocalFileSystem.info, name))
            with pytest.raises(storage.DeniedError, match=name):
                kinoloom.train(recipe, "train.steps=3")
    assert (Run(run).checkpoints.steps(), len(metrics(run))) == ([1, 2], 2)


def test_a_torn_line_costs_only_itself(tmp_path):
    log, entries = Log(tmp_path / "damage.jsonl"), [{"step": step, "clip": '{"step": 0}'} for step in (1, 2)]
    log.append(entries[0])
    line = log.path.read_bytes()
    for cut in range(len(line) - 1):
        log.path.write_bytes(line + line[:cut])
        assert log.read() == entries[:1]
        log.append(entries[1])
        assert log.read() == entries
        log.path.write_bytes(line[:cut] + line)  # as the first release went on
        assert log.read() == entries[:1]


def test_a_scan_during_start_up_does_not_replace_the_runs_index(recipe, tmp_path, monkeypatch):
    fill, sent = TrainingRun._fill_cache, []

    def after_a_scan(self, heartbeat):
        write_clip(tmp_path / "clips/late.mp4", 9, "added meanwhile")
        assert len(kinoloom.scan(recipe)["clips"]) == 3
        sent.append(pickle.dumps(self.draws.sources[0].index))  # as to a worker that is not forked
        fill(self, heartbeat)

    monkeypatch.setattr(TrainingRun, "_fill_cache", after_a_scan)
    run = Run(kinoloom.train(recipe, "train.steps=1"))
    for index in (Index(run.index(0)), pickle.loads(sent[0])):
        assert [clip.id for clip in index] == ["0.mp4", "1.mp4"]


def test_commands_work_after_a_torn_line(recipe, tmp_path):
    run = kinoloom.train(recipe, "train.steps=1")
    for log in ("damage.jsonl", "metrics.jsonl"):
        with (run / log).open("a") as file:
            file.write('{"step": 2, "slot": 0, "cl')
    kinoloom.fill_cache(recipe)
    kinoloom.write_report(run)
    assert metrics(kinoloom.train(recipe), "step") == [[1], [2]]
