"""Resizing, signals, errors and kills, with real processes."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import kinoloom
from kinoloom.core.errors import InputError
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.training.trainer import Trainer
from tests.engine.parallel.ranks import finish, free_port, on_ranks, run_commands, start
from tests.io.storage.servers import moto, seaweed
from tests.support import metrics, write_clips, write_recipe


@pytest.fixture
def recipe(tmp_path):
    train = {"batch": 3, "ema": 0.9, "micro_batch": 2}
    return write_recipe(
        tmp_path, write_clips(tmp_path / "clips", 10), data={"tasks": {"t2v": 1, "i2v": 1}}, train=train
    )


def run_of(recipe):
    return Run(recipe.parent / "runs/recipe")


def wait_for_step(recipe, step, alive):
    while len(run_of(recipe).metrics.read()) < step:
        assert alive()
        time.sleep(0.02)


def assert_same_as_unbroken(recipe, *overrides, tolerance=1e-3):
    run = run_of(recipe).folder
    unbroken = kinoloom.train(recipe, *overrides, f"train.steps={metrics(run)[-1]['step']}", "output=runs/unbroken")
    assert metrics(run, "step", "task", "samples") == metrics(unbroken, "step", "task", "samples")
    np.testing.assert_allclose(metrics(run, "loss"), metrics(unbroken, "loss"), rtol=tolerance)
    # The log rounds these to four digits.
    np.testing.assert_allclose(metrics(run, "sample_losses"), metrics(unbroken, "sample_losses"), rtol=tolerance + 1e-3)


def test_a_run_resized_from_two_ranks_to_one_to_four_is_the_same_run(recipe):
    on_ranks(2, run_commands, ("train", recipe, "train.steps=3", "cache.workers=1"))
    kinoloom.train(recipe, "train.steps=6")
    on_ranks(4, run_commands, ("train", recipe, "train.steps=9", "parallel={sequence=2, shard=2}"))
    assert_same_as_unbroken(recipe)


def test_ranks_share_scanning_caching_validation_and_sampling(recipe, capfd):
    folder = recipe.parent
    (folder / "prompts.txt").write_text("a\nb\nc\n")
    validation = 'validation.prompts=["a"]'
    sample = "sample", run_of(recipe).folder, "--prompts", folder / "prompts.txt", "--out"
    on_ranks(
        4,
        run_commands,
        ("scan", recipe),
        ("cache", recipe),
        ("train", recipe, validation, "parallel.sequence=2"),
        (*sample, folder / "apart"),
        (*sample, folder / "paired", "--sequence", 2),
    )
    assert kinoloom.fill_cache(recipe)["encoded"] == {"latents": 0, "text": 0}
    run_commands((*sample, folder / "alone"))
    (averaged,) = kinoloom.sample(run_of(recipe).folder, prompt="a", ema=True, out=folder / "averaged.mp4")
    pairs = [
        (folder / how / f"000{n}.mp4", folder / f"alone/000{n}.mp4") for how in ("apart", "paired") for n in range(3)
    ]
    for ours, theirs in [*pairs, (run_of(recipe).samples / "step-00000004/0000.mp4", averaged)]:
        assert abs(kinoloom.read_video(ours).astype(int) - kinoloom.read_video(theirs)).mean() < 2


def train_counting_decodes(recipe, log):
    from kinoloom.data.formats import base

    read = base.open_stream

    def counted(stream):
        with log.open("a") as file:
            print(stream.location, file=file)
        return read(stream)

    base.open_stream = counted
    kinoloom.train(recipe, "parallel.sequence=2", "cache.mode=off", "data.tasks={t2v=1}")


def test_a_sequence_group_decodes_each_clip_once(recipe):
    on_ranks(2, train_counting_decodes, recipe, recipe.parent / "log")
    assert len((recipe.parent / "log").read_text().splitlines()) == 4 * 3


def train_with_a_damaged_clip(recipe, output):
    from kinoloom.core.errors import UnusableError
    from kinoloom.data.formats import base

    read = base.open_stream

    def damaged(stream):
        if stream.location.endswith(("2.mp4", "7.mp4")):
            raise UnusableError("damaged", "It is cut short.")
        return read(stream)

    base.open_stream = damaged
    kinoloom.train(recipe, "cache.mode=off", "train.steps=6", f"output={output}")


def test_damage_is_replaced_alike_on_any_layout(recipe):
    runs = [Run(recipe.parent / name) for name in ("one", "two")]
    for ranks, run in enumerate(runs, 1):
        on_ranks(ranks, train_with_a_damaged_clip, recipe, run.folder)
    assert runs[0].damage.read() == runs[1].damage.read() != []
    assert metrics(runs[0].folder, "samples") == metrics(runs[1].folder, "samples")


def test_sigterm_to_one_rank_saves_and_ends_them_all(recipe):
    ranks = start(2, run_commands, ("train", recipe, "train.steps=9999", "train.save_every=9999"), joined=False)
    wait_for_step(recipe, 2, ranks[0].is_alive)
    os.kill(ranks[1].pid, signal.SIGTERM)
    assert finish(ranks, 60) == [0, 0]
    assert run_of(recipe).checkpoints.steps() == [len(run_of(recipe).metrics.read())]


def train_failing_on_rank_1(recipe, killed=False):
    step = Trainer.step

    def failing(self, number, share):
        if (self.world.rank, number) == (1, 2):
            if killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("the card fell out")
        return step(self, number, share)

    Trainer.step = failing
    with (recipe.parent / f"stderr-{os.environ['RANK']}").open("w") as sys.stderr:
        run_commands(("train", recipe))


def test_an_error_on_one_rank_ends_all_with_its_message(recipe):
    assert finish(start(2, train_failing_on_rank_1, recipe, joined=False), 60) == [1, 1]
    said = (recipe.parent / "stderr-0").read_text()
    assert "Error on rank 1" in said
    assert "the card fell out" in said


def test_a_killed_rank_ends_the_others_with_a_remedy(recipe):
    assert finish(start(2, train_failing_on_rank_1, recipe, True, joined=False), 60) == [1, -9]
    said = (recipe.parent / "stderr-0").read_text()
    assert "Another rank has ended" in said
    assert "Traceback" not in said


def test_an_impossible_layout_lists_those_that_work():
    with pytest.raises(InputError, match=r"sequence = 1, 2, each with shard = 1, 2, 3, 6\."):
        ParallelSettings(sequence=3).check(ranks=6, heads=16)


def agent(recipe, port, host):
    rendezvous = (
        f"--rdzv-endpoint=127.0.0.1:{port} --rdzv-backend=c10d --rdzv-conf=is_host={host} --local-addr=127.0.0.1"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", *rendezvous.split()]
    command += ["-m", "kinoloom", "train", str(recipe), "train.steps=20", "train.save_every=4"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # as the manual says
    return subprocess.Popen(command, env=os.environ | variables)


@pytest.mark.slow
def test_two_nodes_recover_after_one_is_killed_and_restarted(recipe):
    port = free_port()
    nodes = [agent(recipe, port, 1), agent(recipe, port, 0)]
    try:
        wait_for_step(recipe, 5, lambda: nodes[0].poll() is None)
        for process in [psutil.Process(nodes[1].pid), *psutil.Process(nodes[1].pid).children(recursive=True)]:
            process.kill()
        nodes.pop().wait()
        assert len(run_of(recipe).metrics.read()) < 20
        nodes.append(agent(recipe, port, 0))
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_as_unbroken(recipe, tolerance=1e-2)


def check_training_on_a_store(recipe, store, monkeypatch):
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    shards = kinoloom.pack(str(recipe.parent / "clips"), f"{store.url}/shards")
    remote = f"data.source={shards}", f"train.checkpoints={store.url}/checkpoints", "train.keep=2"
    on_ranks(2, run_commands, ("train", recipe, *remote))
    kinoloom.train(recipe, *remote, "train.steps=7")
    assert run_of(recipe).checkpoints.steps() == [6, 7]
    assert not any((run_of(recipe).folder / "checkpoints").iterdir())
    assert kinoloom.sample(run_of(recipe).folder, prompt="a", out=recipe.parent / "a.mp4")[0].exists()
    assert_same_as_unbroken(recipe, remote[0])


def test_a_run_trains_from_and_checkpoints_to_s3(recipe, monkeypatch):
    with moto() as store:
        check_training_on_a_store(recipe, store, monkeypatch)


@pytest.mark.store
def test_a_run_trains_from_and_checkpoints_to_a_real_store(recipe, monkeypatch, tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("seaweed")) as store:
        check_training_on_a_store(recipe, store, monkeypatch)
