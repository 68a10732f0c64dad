"""Memory and arithmetic, known ahead."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import kinoloom
from benchmarks.common import peak_bytes
from benchmarks.models import recipe_of
from kinoloom.app.commands.plan import show
from kinoloom.core.errors import InputError
from kinoloom.core.gpus import peak_flops
from kinoloom.core.machine import GIB, Machine
from kinoloom.engine.forecast.advice import Limits, propose
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.flops import FlopCounter
from kinoloom.engine.forecast.memory_check import check_step_memory
from kinoloom.engine.forecast.peak import Forecaster
from kinoloom.engine.forecast.phases import JobForecaster
from kinoloom.engine.forecast.trace import trace
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.training.meter import Meter
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.training.trainer import RankBatch
from tests.engine.memory.networks import LORA, rank_batch_of, trainer_of, workload_of
from tests.support import write_clip, write_clips, write_recipe

ALONE = ParallelSettings()


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    write_clip(write_clips(folder / "clips", 2) / "long.mp4", 7, "the longest", frames=17)
    return write_recipe(folder, folder / "clips", data={"frames": [9, 17]})


@pytest.mark.parametrize(("level", "lora"), [("none", None), ("attention", LORA)])
def test_the_forecast_is_near_what_the_allocator_reports(level, lora):
    workload = workload_of({"family": "nano", "blocks": 6, "heads": 2}, lora, (128, 96))

    def train():
        trainer = trainer_of(workload, checkpointing=level, batch=1)
        sample = workload.sample(trainer.network)
        trainer.step(1, RankBatch([sample], sample, 1))

    settings = TrainSettings(checkpointing=level, optimizer="adamw")
    forecast = Forecaster(workload, torch.float32, 1).peak(settings, ALONE)
    assert forecast.total == pytest.approx(peak_bytes(train), rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(("level", "count"), [("full", 3), ("attention", 1), ("attention", 4)])
def test_faster_blocks_take_no_more_than_is_forecast(level, count):
    workload = workload_of({"family": "nano", "blocks": 8, "heads": 2}, LORA, (128, 96))
    keys = {"checkpointing": level, "faster_blocks": count}

    def train():
        trainer = trainer_of(workload, batch=1, **keys)
        sample = workload.sample(trainer.network)
        trainer.step(1, RankBatch([sample], sample, 1))

    forecast = Forecaster(workload, torch.float32, 1).peak(TrainSettings(optimizer="adamw", **keys), ALONE)
    assert 0.95 < forecast.total / peak_bytes(train) < 1.25


@pytest.mark.slow
def test_flops_match_torchs_count_of_a_real_pass(adapted):
    trainer, longer = trainer_of(adapted), replace(adapted, frames=21)
    sample = longer.sample(trainer.network)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        trainer.backward(1, RankBatch([sample], sample, 1))
    assert FlopCounter(adapted).of([sample]) == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_repeated_blocks_count_in_full():
    workload = workload_of({"family": "nano", "blocks": 6, "heads": 2})
    trainer = trainer_of(workload)
    sample = workload.sample(trainer.network)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        trainer.backward(1, RankBatch([sample], sample, 1))
    assert trace(workload, torch.float32, "full").flops == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.mark.slow
def test_smaller_cards_get_slower_settings_and_lossy_ones_last():
    workload = workload_of(lora=LORA, size=(128, 128))
    request = JobForecaster(Demands(workload, workload, workload), "float32", Machine(32 * GIB, 24 * GIB))
    recipe, most, found = recipe_of(workload, batch=1, micro_batch=1, checkpointing="full"), 1e12, []
    while proposal := propose(request, recipe, Limits(most), ["train"]):
        peak = request.usage(proposal.recipe, "train").gpu_bytes
        assert peak <= most
        found.append(" ".join(proposal.overrides).replace("train.", ""))
        most = peak - 1
    between = ["checkpointing=attention faster_blocks=2", "checkpointing=attention faster_blocks=1"]
    assert found[:4] == ["checkpointing=none", *between, "checkpointing=attention"]
    levels = [each for each in found if "faster_blocks" not in each]
    assert levels[:4] == ["checkpointing=none", "checkpointing=attention", "", "checkpointing=offload"]
    assert "swap_blocks" in levels[4] and "fp8" not in levels[4]
    rounding = [next((key for key in ("fp8", "nf4") if key in each), "exact") for each in found]
    assert rounding == sorted(rounding) and rounding[-1] == "nf4" and "swap_blocks=4" in found[-1]


@pytest.mark.slow
def test_ranks_share_the_state_and_a_sequence_group_the_activations():
    forecaster, train = Forecaster(workload_of(size=(256, 256)), torch.float32, 2), TrainSettings()
    copied, sharded, split = (
        forecaster.peak(train, ParallelSettings(**x)) for x in ({"shard": 1}, {}, {"sequence": 2})
    )
    assert sharded.optimizer == copied.optimizer // 2
    assert 0.45 < split.activations / sharded.activations < 0.65


def test_plan_forecasts_the_largest_bucket_and_proposes_settings(recipe):
    result = kinoloom.plan(recipe, "train.checkpointing=full", memory=24)
    assert (result["tokens"], result["precision"], result["fits"]) == (5 * 4 * 4, "bfloat16", True)
    assert result["peak_memory_bytes"] == sum(result["parts"].values())
    assert show(result).endswith("train.checkpointing=none")
    assert "No settings fit" in show(kinoloom.plan(recipe, memory=0.5))


@pytest.mark.parametrize(
    "flags",
    [
        {"ranks": 0},
        {"host_memory": 0},
        {"step": 1, "host_memory": 32},
        {"memory": -1},
        {"step": 0},
        {"step": 10**16},
        {"out": "x"},
        {"step": 1, "memory": 24},
    ],
)
def test_plan_refuses_flags_that_make_no_sense(recipe, flags):
    with pytest.raises(InputError, match=f"--{next(iter(flags)).replace('_', '-')}"):
        kinoloom.plan(recipe, **flags)


def test_a_step_that_was_trained_on_other_clips_says_so(recipe, tmp_path, capsys):
    drawn = [sample["id"] for sample in kinoloom.plan(recipe, step=1)["samples"]]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps({"step": n, "samples": drawn}) + "\n" for n in (1, 2)))
    for step in (1, 2):
        kinoloom.plan(recipe, f"output={tmp_path}", step=step)
        assert ("has changed since" in capsys.readouterr().err) == (step == 2)


def test_showing_a_step_loads_no_torch(recipe):
    code = (
        "import sys, kinoloom; assert kinoloom.plan(sys.argv[1], step=3)['samples']; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, recipe], check=True)


def test_a_rehearsal_leaves_no_trace():
    workload, states = workload_of(lora=LORA.replace(dropout=0.5)), []
    for rehearsed in (True, False):
        trainer = trainer_of(workload, learning_rate=1e-2, ema=0.9)
        if rehearsed:
            check_step_memory(trainer, workload)
        trainer.step(1, rank_batch_of(workload, trainer))
        states.append(trainer.state())
    assert all(torch.equal(tensor, states[1][name]) for name, tensor in states[0].items())


def test_a_lack_of_memory_names_the_bucket_and_what_would_help():
    def exhaust(*_):
        raise torch.OutOfMemoryError

    workload = workload_of(lora=LORA)
    trainer = trainer_of(workload, checkpointing="full")
    trainer.network.blocks()[1].register_forward_hook(exhaust)
    with pytest.raises(InputError, match=r"32×32×9.*micro_batch=1; train.checkpointing=offload;.*fp8=true"):
        check_step_memory(trainer, workload)


def test_the_meter_traces_one_step_and_gives_mfu_on_a_known_gpu(tmp_path):
    workload = workload_of()
    trainer = trainer_of(workload)
    meter = Meter(trainer.world, 2, tmp_path, lambda samples: 378e12 * len(samples))
    share = rank_batch_of(workload, trainer)
    for step in (1, 2):
        with meter.tracing(step):
            trainer.step(step, share)
    (path,) = tmp_path.glob("profile/*")
    assert path.name == "step-2-rank-0.json.gz"
    assert "aten::addmm" in {
        event.get("name") for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    }

    assert "mfu" not in meter.read(2.0, 0.0, 100, share.samples) and peak_flops("Tesla T4") is None
    meter.ceiling = peak_flops("NVIDIA H100 PCIe")
    assert meter.read(2.0, 0.0, 100, share.samples)["mfu"] == 0.5 and "MFU 50%" in str(meter)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dora", "lokr", "loha"])
def test_each_method_of_adapter_is_forecast_near_what_the_allocator_reports(method):
    workload = workload_of({"family": "nano", "blocks": 4, "heads": 4}, LORA.replace(method=method), (96, 96))

    def train():
        trainer = trainer_of(workload, checkpointing="full", batch=1)
        sample = workload.sample(trainer.network)
        trainer.step(1, RankBatch([sample], sample, 1))

    forecast = Forecaster(workload, torch.float32, 1).peak(TrainSettings(optimizer="adamw", batch=1), ALONE)
    assert forecast.total == pytest.approx(peak_bytes(train), rel=0.15)
