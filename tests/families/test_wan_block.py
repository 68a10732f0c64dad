"""Wan's block, which keeps less when the run offloads."""

from functools import partial

import pytest
import torch

from benchmarks.common import peak_bytes
from benchmarks.models import make_trainer
from benchmarks.timing import lora_workload
from kinoloom.engine.forecast.peak import Forecaster
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.training.trainer import RankBatch
from kinoloom.engine.weights.settings import LoraSettings
from tests.engine.memory.networks import errors, gradients, trainer_of, workload_of
from tests.miniatures import wan


@pytest.mark.parametrize("lora", [None, LoraSettings(rank=2, dropout=0.3, dropout_per="token")], ids=["full", "lora"])
def test_keeping_less_changes_no_gradient_in_bfloat16(tmp_path, lora):
    workload = workload_of(wan.make(tmp_path), lora)
    plain, lean = (trainer_of(workload, precision="bfloat16", checkpointing=each) for each in ("none", "offload"))
    assert [each.network.blocks()[0].lean for each in (plain, lean)] == [False, True]
    assert errors(gradients(workload, lean), gradients(workload, plain)) == [0, 0]


@pytest.mark.slow
def test_the_memory_that_it_saves_is_forecast(tmp_path):
    workload = lora_workload("wan", tmp_path, (512, 512), 13, num_attention_heads=4, num_layers=2, ffn_dim=1384)
    forecaster, forecast, measured = Forecaster(workload, torch.bfloat16, 1), [], []
    for level in ("full", "offload"):
        trainer = make_trainer(workload, precision="bfloat16", checkpointing=level, batch=1)
        sample = workload.sample(trainer.network)
        measured.append(peak_bytes(partial(trainer.backward, 1, RankBatch([sample], sample, 1))))
        forecast.append(forecaster.peak(trainer.settings, ParallelSettings()).activations)
    assert measured[1] < 0.85 * measured[0]
    assert forecast == pytest.approx(measured, rel=0.1)
