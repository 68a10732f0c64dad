"""What each phase's forecast counts, on a small model."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import kinoloom
from benchmarks.common import peak_bytes
from benchmarks.models import recipe_of
from kinoloom.app.commands.plan import show
from kinoloom.app.recipe.draft import Draft
from kinoloom.app.recipe.fitting import with_shorter_windows
from kinoloom.core.machine import GIB, Machine
from kinoloom.engine.forecast.advice import Limits, propose
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.peak import Forecaster
from kinoloom.engine.forecast.phases import JobForecaster
from kinoloom.engine.weights.settings import StackedLora
from kinoloom.engine.weights.stacking import read_stack, stacked
from tests.engine.memory.networks import LORA, trainer_of, workload_of
from tests.engine.weights.adapters import trained
from tests.support import write_clips, write_recipe
from tests.tools.export.deltas import exporter

WORKLOAD = workload_of(lora=LORA, size=(96, 80))


@pytest.fixture(scope="module")
def forecaster():
    """On a GPU, with many long clips to decode."""
    demands = Demands(WORKLOAD, WORKLOAD, WORKLOAD, decode_bytes=GIB, decodes=100)
    return JobForecaster(demands, "float32", Machine(32 * GIB, 24 * GIB))


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phases")
    return write_recipe(folder, write_clips(folder / "clips", 2))


def test_generating_is_forecast_near_what_the_allocator_reports():
    workload = replace(WORKLOAD, size=(256, 192))
    network = trainer_of(workload).network.eval()
    sample = workload.sample(network)
    measured = peak_bytes(torch.no_grad()(lambda: network(sample.latents[None], torch.ones(1), [sample.conditioning])))
    assert Forecaster(workload, torch.float32, 1).generating(workload, 1) == pytest.approx(measured, rel=0.15)


def test_offloaded_activations_move_to_the_host_as_powers_of_two(forecaster):
    kept, offloaded = (
        forecaster.usage(recipe_of(WORKLOAD, checkpointing=x, batch=1), "train") for x in ("full", "offload")
    )
    width = forecaster.step.network.blocks()[0].attn.to_q.in_features
    tokens = 4 * WORKLOAD.tokens * width
    pinned = 2 ** tokens.bit_length()
    assert tokens < pinned < 2 * tokens
    assert offloaded.host_bytes - kept.host_bytes == 4 * pinned
    assert offloaded.gpu_bytes < kept.gpu_bytes


def test_a_checkpoints_copy_counts_on_the_host(forecaster):
    plain, averaged = (forecaster.usage(recipe_of(WORKLOAD, ema=ema), "train") for ema in (None, 0.99))
    adapter = sum(weight.nbytes for weight in forecaster.step.network.parameters() if weight.requires_grad)
    assert averaged.host_bytes - plain.host_bytes == averaged.gpu_bytes - plain.gpu_bytes == adapter


def test_a_small_host_gets_fewer_workers(forecaster):
    recipe = recipe_of(WORKLOAD, checkpointing="none")
    recipe = recipe.replace(cache=recipe.cache.replace(workers=8))
    assert forecaster.usage(recipe, "cache").host_bytes > 16 * GIB
    assert propose(forecaster, recipe, Limits(host=10 * GIB)).overrides == ["cache.workers=2"]


def test_without_a_gpu_all_is_host_memory(recipe, pretend):
    pretend(Machine(8 * GIB))
    result = kinoloom.plan(recipe, host_memory=4)
    assert result["fits"] and (result["precision"], result["host_memory"]) == ("float32", 4)
    assert {each["gpu_bytes"] for each in result["phases"].values()} == {0}
    assert result["phases"]["train"]["host_bytes"] > result["peak_memory_bytes"]
    assert all(f"\n  {phase} " in show(result) for phase in result["phases"])


def test_a_host_that_is_too_small_fails_a_plan_whose_gpu_is_large(recipe):
    result = kinoloom.plan(recipe, memory=80, host_memory=1)
    assert (result["fits"], result["proposal"]) == (False, None)
    assert "does not fit a GPU of 80 GiB and a host of 1 GiB" in show(result)


def test_init_tries_shorter_windows_in_turn(tmp_path):
    drafts = with_shorter_windows(Draft(tmp_path, {"data.frames": [33, 81]}), WORKLOAD.family.geometry)
    assert [draft.values["data.frames"] for draft in drafts] == [[33, 81], [33, 41], [21]]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "lora"), [("lora", LORA), ("dora", None), ("loha", None)])
def test_a_stacked_adapter_is_forecast_above_what_it_takes(method, lora, tmp_path):
    workload = workload_of({"family": "nano", "blocks": 2, "heads": 2}, lora, (128, 128))
    exporter(workload.family, "comfyui").adapter([trained(workload.family, method, rank=32)], tmp_path)
    recipe, loras = recipe_of(workload), (StackedLora(path=str(tmp_path)),)
    forecaster = JobForecaster(Demands(workload, workload, workload), "float32", Machine(32 * GIB, 24 * GIB))
    stacking = recipe.replace(validation=recipe.validation.replace(loras=loras))
    plain, forecast = (next(forecaster._validation(each)).device for each in (recipe, stacking))

    network, stack = trainer_of(workload).network.eval(), read_stack(loras, workload.family)
    sample = workload.sample(network)

    @torch.no_grad()
    def denoise(stack):
        with stacked(network, stack):
            network(sample.latents[None], torch.ones(1), [sample.conditioning])

    without, measured = (peak_bytes(partial(denoise, each)) for each in ((), stack))
    assert max(measured - without, 0) < forecast - plain < 2 * without
