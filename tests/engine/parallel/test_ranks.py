"""What ranks check of one another: that they agree, that one is still at work, and which is slow."""

import os
import time
from datetime import timedelta

import pytest
import torch

import kinoloom
from kinoloom.core.errors import InputError
from kinoloom.engine.parallel import agreement, world
from kinoloom.engine.parallel.agreement import differences
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.training import fetcher, stragglers
from kinoloom.engine.training.stragglers import OwnTime, Stragglers
from tests.engine.parallel.ranks import finish, on_ranks, run_commands, start
from tests.support import metrics, write_clips, write_recipe


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path, write_clips(tmp_path / "clips", 4))


def is_second():
    return os.environ["RANK"] == "1"


def test_a_difference_names_its_values_and_their_ranks():
    by_rank = [{"seed": 1, "same": 0}] * 3 + [{"seed": 2, "same": 0, "lora.rank": 8}, {"seed": 1, "same": 0}]
    assert differences(by_rank) == [
        "seed: 1 on ranks 0-2, 4; 2 on rank 3",
        "lora.rank: not set on ranks 0-2, 4; 8 on rank 3",
    ]


def differ_in_turn(recipe):
    def refused(message, *overrides, command=kinoloom.train):
        with pytest.raises(InputError, match=message):
            command(recipe, *(overrides if is_second() else ()))

    refused("seed: 42 on rank 0; 7 on rank 1", "seed=7")
    refused("parallel.sequence: 1 on rank 0; 2 on rank 1", "parallel.sequence=2")
    refused(r"data\[0\].source: .*other. on rank 1", f"data.source={recipe.parent / 'other'}", command=kinoloom.scan)
    refused(r"data\[0\].repeats", "data.repeats=2", command=kinoloom.fill_cache)
    with pytest.MonkeyPatch.context() as patch:
        if is_second():
            patch.setattr(agreement, "source_digest", lambda: "edited")
        refused("Kinoloom's code: .* on rank 0; .edited. on rank 1")
    with pytest.MonkeyPatch.context() as patch:
        if is_second():  # its node lacks a clip
            is_file = os.path.isfile
            patch.setattr(os.path, "isfile", lambda path: is_file(path) and not str(path).endswith("2.mp4"))
        refused(r'2.mp4: ".* bytes" on rank 0; "missing" on rank 1')


def test_ranks_that_differ_are_refused_by_name(recipe):
    on_ranks(2, differ_in_turn, recipe)
    assert not (recipe.parent / "runs/recipe/run.json").exists()


def train_with_own_seed(recipe):
    run_commands(("train", recipe, f"seed={os.environ['RANK']}"))


@pytest.mark.slow
def test_the_command_fails_on_ranks_with_different_seeds(recipe):
    assert finish(start(2, train_with_own_seed, recipe, joined=False)) == [InputError.exit_code] * 2


def wait_for_rank0(recipe):
    world.timedelta = lambda minutes: timedelta(seconds=minutes)
    ranks = world.World(torch.device("cpu"), ParallelSettings(timeout_minutes=2))
    assert ranks.on_rank0(lambda: time.sleep(5) or "hashed") == "hashed"
    with ranks.patience():
        time.sleep(3 * is_second())
    assert ranks.gather(ranks.rank) == [0, 1]

    asked = []
    world.timedelta = lambda minutes: asked.append(minutes) or timedelta(minutes=minutes)
    kinoloom.scan(recipe, "parallel.timeout_minutes=77")
    kinoloom.fill_cache(recipe, "parallel={timeout_minutes=77, shard=8}")
    assert set(asked) == {77}


@pytest.mark.slow
def test_downloads_and_hashing_outlast_the_timeout_that_every_command_obeys(recipe):
    on_ranks(2, wait_for_rank0, recipe)


def freeze_a_rank():
    world.timedelta = lambda minutes: timedelta(seconds=minutes)
    with world.join(ParallelSettings(timeout_minutes=5)) as ranks:
        time.sleep(60 * is_second())
        ranks.on_rank0(list)


@pytest.mark.slow
def test_a_rank_that_never_arrives_still_times_out():
    assert finish(start(2, freeze_a_rank, joined=False), seconds=50) == [1, 1]


@pytest.mark.parametrize(("slow", "cause"), [((0.9, 1), "loading data"), ((0.1, 2), "computing"), ((0.1, 1.1), None)])
def test_a_rank_is_named_once_it_has_been_slow_for_some_steps(monkeypatch, slow, cause):
    warnings, found = [], Stragglers()
    monkeypatch.setattr(stragglers, "warn", warnings.append)
    times = [OwnTime(0.1, 1, "a"), OwnTime(0.1, 1, "a"), OwnTime(*slow, "b")]
    for step in range(1, 30):
        entry = found.note(step, 6, times[::-1] if step == 3 else times)
        assert len(warnings) == (cause is not None and step >= 8)
    assert entry == {"slowest_rank": 2, "slowest_rank_lag_seconds": pytest.approx(sum(slow) - 1.1)}
    assert all("rank 2, on b" in each and cause in each for each in warnings)


def train_slowly(recipe, part):
    from diffusers.models.transformers.transformer_hunyuan_video15 import HunyuanVideo15TransformerBlock as Block

    owner, name = (fetcher, "fetch") if part == "loading data" else (Block, "forward")
    work, warnings = getattr(owner, name), []
    setattr(owner, name, lambda *given, **more: time.sleep(0.3 * is_second()) or work(*given, **more))
    stragglers.warn = warnings.append
    kinoloom.train(recipe, "train.steps=7", "train.save_every=99", "train.checkpointing=none")
    assert ["rank 1" in each and part in each for each in warnings] == [True], warnings


@pytest.mark.slow
@pytest.mark.parametrize("part", ["loading data", "computing"])
def test_the_log_names_a_slow_rank(recipe, part):
    on_ranks(2, train_slowly, recipe, part)
    assert metrics(recipe.parent / "runs/recipe", "slowest_rank")[2:] == [[1]] * 5
