"""`train.fuse`, and blocks that compile to one graph."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product

import pytest
import torch
from torch._functorch._aot_autograd.autograd_cache import check_cacheable

from benchmarks.models import make_trainer
from kinoloom.engine.parallel.apply import _compiled
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.training.trainer import RankBatch
from kinoloom.engine.weights.beside import run_beside
from kinoloom.engine.weights.updates import update_of
from kinoloom.families import FAMILIES, kernels
from tests.engine.memory.networks import LORA, errors, gradients, trainer_of, workload_of
from tests.engine.memory.test_exact import Calls
from tests.engine.parallel.ranks import on_ranks, run_commands
from tests.engine.training.test_loop import weights
from tests.support import write_manifest, write_recipe

NANO = {"family": "nano", "blocks": 2, "heads": 2}


def captions_of(workload):
    return (5, 5) if workload.family.settings.family == "cosmos" else (5, 9)  # it pads them all


def test_fusing_changes_no_gradient(adapted, monkeypatch):
    monkeypatch.setattr("kinoloom.families.kandinsky5.network._round", lambda x, dtype: x)
    plain, fused = (gradients(adapted, trainer_of(adapted, fuse=fuse), captions_of(adapted)) for fuse in (False, True))
    assert max(errors(fused, plain)) < 1e-5


@pytest.mark.parametrize(
    ("lora", "train"),
    [
        (None, {}),
        (LORA.replace(alpha=2, dropout=0.3), {"checkpointing": "full", "swap_blocks": 2}),
        (LORA.replace(dropout=0.3, dropout_on="hidden"), {}),
        (LORA.replace(targets=("attn.to_k", "ff.net.2")), {}),
        (LORA.replace(method="dora"), {}),
        (LORA, {"fp8": True}),
    ],
)
def test_fusing_goes_with_other_settings(lora, train):
    workload = workload_of(NANO, lora)
    plain, fused = (gradients(workload, trainer_of(workload, fuse=fuse, **train)) for fuse in (False, True))
    assert max(errors(fused, plain)) < 1e-5


def test_a_fused_layer_keeps_an_adapter_that_runs_beside_it():
    workload, results = workload_of(NANO, LORA), []
    factors = {"lora_A.weight": torch.randn(2, 64), "lora_B.weight": torch.randn(64, 2)}
    for fuse, stacked in (False, False), (False, True), (True, True):
        trainer = trainer_of(workload, fuse=fuse)
        if stacked:
            run_beside(trainer.network.blocks()[0].attn.to_v, update_of(factors, 1.0))
        results.append(gradients(workload, trainer))
    assert min(errors(results[1], results[0])) > 1e-3 > 1e-5 > max(errors(results[2], results[1]))


def test_fusing_takes_fewer_products_and_sums():
    workload, counts = workload_of(NANO, LORA), []
    for fuse in False, True:
        trainer = trainer_of(workload, fuse=fuse)
        with Calls() as calls, torch.no_grad():
            sample = workload.sample(trainer.network)
            trainer.network(sample.latents[None], torch.tensor([0.5]), [sample.conditioning])
        counts.append((calls.names.count("addmm"), calls.names.count("add")))
    (products, sums), (fused_products, fused_sums) = counts
    adapters = sum("lora_B" in name for name in trainer.weights)
    assert (products - fused_products, sums - fused_sums) == (2 * 2, adapters)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "level"), [*product(FAMILIES.names(), ["attention", "full"]), ("wan", "offload")])
def test_a_block_compiles_to_one_graph_that_serves_other_lengths(tmp_path, monkeypatch, name, level):
    adapted = workload_of(import_module(f"tests.miniatures.{name}").make(tmp_path), LORA)
    other = replace(adapted, size=(64, 32), frames=1 + adapted.family.geometry.temporal)
    torch.compiler.reset()
    monkeypatch.setattr("kinoloom.families.kandinsky5.network._round", lambda x, dtype: x)
    backend = "aot_eager" if name == "nano" else "eager"  # tracing backward takes minutes for the larger blocks
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    plain, compiled = trainer_of(adapted), trainer_of(adapted, compile=True, fuse=True, checkpointing=level)
    for place, (workload, captions) in enumerate([(adapted, captions_of(adapted)), (other, (7, 7))]):
        with torch.compiler.set_stance("fail_on_recompile" if place else "default"):
            ours = gradients(workload, compiled, captions)
        assert max(errors(ours, gradients(workload, plain, captions))) < 1e-4


def test_a_gpus_attention_compiles_to_one_graph_that_torch_will_keep(monkeypatch):
    def keepable(graph, inputs):
        check_cacheable(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(kernels, "choose_backend", lambda device, dtype: kernels.CUDNN)
    monkeypatch.setattr(kernels, "_CUDNN_FROM", 32)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=keepable, fullgraph=True))
    block = _compiled(lambda x: kernels.run_attention(x, x, x, None))
    for tokens, stance in (40, "default"), (24, "fail_on_recompile"):
        x = torch.randn(2, tokens, 3, 8)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(block(x), kernels.attend_by(kernels.DEFAULT, x, x, x, None))


def _train_compiled(*command):
    torch.compile = partial(torch.compile, backend="eager")
    run_commands(command)


@pytest.mark.slow
def test_sequence_parallel_blocks_compile_with_the_gradient_of_one_process(tmp_path):
    train = {"steps": 2, "batch": 1, "optimizer": "adamw", "learning_rate": 0.0, "checkpointing": "attention"}
    recipe = write_recipe(tmp_path, write_manifest(tmp_path), model=NANO, train=train, data={"tasks": {"t2v": 1}})
    run_commands(("train", recipe))
    keys = "output=runs/two", "parallel.sequence=2", "train.compile=true", "train.fuse=true"
    on_ranks(2, _train_compiled, "train", recipe, *keys)
    alone, shared = (weights(tmp_path / "runs" / name, 2, "optimizer/mean/") for name in ("recipe", "two"))
    torch.testing.assert_close(shared, alone, atol=1e-6, rtol=1e-4)


def _compare_in_a_sequence_group(model):
    torch.compile = partial(torch.compile, backend="eager")
    workload, found = workload_of(model, LORA), []
    for compile in False, True:
        parallel = ParallelSettings(sequence=2, head_groups=2)
        trainer = make_trainer(workload, "cpu", parallel, compile=compile, fuse=compile, checkpointing="attention")
        sample = workload.sample(trainer.network)
        _, losses = trainer.backward(1, RankBatch([sample], sample, 1))
        grads = [each.grad.full_tensor().flatten() for each in trainer.weights.values()]
        found.append((losses["velocity"], torch.cat(grads)))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and max(errors(*found)) < 1e-4


@pytest.mark.slow
def test_ltx2_compiles_around_the_keys_that_its_sound_gathers(tmp_path, ltx2):
    on_ranks(2, _compare_in_a_sequence_group, ltx2.make(tmp_path))
