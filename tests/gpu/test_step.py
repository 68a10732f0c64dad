"""The GPU's own paths, on blocks of real width with random weights."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.exposure import exposure_of
from benchmarks.models import random_model, stepper
from kinoloom.core.errors import InputError
from kinoloom.engine.forecast.memory_check import check_step_memory
from kinoloom.engine.forecast.peak import Forecaster
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.memory import quantization, transfer
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.attention import attend
from kinoloom.families.kandinsky5 import nabla
from tests.engine.memory.networks import errors, gradients, rank_batch_of, trainer_of

pytestmark = pytest.mark.gpu
GPU = "cuda:0"


@pytest.fixture(scope="module", params=["hunyuan15", "wan"])
def workload(request, tmp_path_factory):
    family = random_model(request.param, tmp_path_factory.mktemp("model"), num_layers=6)
    weights = list(family.weights())
    family.weights = lambda: iter(weights)
    return Workload(family, LoraSettings(), frozenset({"t2v"}), (848, 480), 21)


@pytest.fixture(scope="module")
def expected(workload):
    return gradients(workload, trainer_of(workload, GPU))


@pytest.mark.parametrize("tokens", [300, 9000])
def test_unequal_samples_attend_as_under_a_dense_mask(tokens):
    inputs = [torch.randn(2, tokens, 2, 128, device=GPU, requires_grad=True) for _ in range(3)]
    valid = [tokens - 100, tokens]
    mask = (torch.arange(tokens) < torch.tensor(valid)[:, None])[:, None, None].to(GPU)
    exact = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), mask).transpose(1, 2)
    result = attend(*(x.bfloat16() for x in inputs), valid).float()
    ours, theirs = ([x, *torch.autograd.grad(x.square().sum(), inputs)] for x in (result, exact))
    assert max(errors(ours, theirs)) < 0.01


def test_nablas_sparse_kernel_agrees_with_its_dense_mask():
    inputs = [torch.randn(1, 24 * nabla.BLOCK, 2, 64).bfloat16().float().requires_grad_() for _ in range(3)]
    near = nabla.neighbours((4, 2, 3), (1, 3, 3), torch.device("cpu"))
    dense = nabla.Nabla(near, 0.5)(*inputs)
    sparse = nabla.Nabla(near.to(GPU), 0.5)(*(x.to(GPU, torch.bfloat16) for x in inputs)).float().cpu()
    ours, theirs = ([x, *torch.autograd.grad(x.square().sum(), inputs)] for x in (sparse, dense))
    assert max(errors(ours, theirs)) < 0.01


@pytest.mark.parametrize(("level", "swap"), [("attention", 0), ("full", 0), ("offload", 6), ("none", 3)])
def test_checkpointing_and_swapping_change_nothing_but_the_order_of_sums(workload, expected, level, swap):
    trainer = trainer_of(workload, GPU, checkpointing=level, swap_blocks=swap)
    for _ in range(2):
        loss, gradient = errors(gradients(workload, trainer), expected)
        assert loss == 0 and gradient < 0.005


def test_packed_attention_is_kept_too(workload):
    short = replace(workload, frames=1)
    kept, plain = (gradients(short, trainer_of(short, GPU, checkpointing=level)) for level in ("attention", "none"))
    assert max(errors(kept, plain)) < 0.005


@pytest.mark.parametrize(("setting", "most"), [("fp8", 0.1), ("nf4", 0.25)])
def test_quantized_weights_stay_near(workload, expected, setting, most):
    trainer = trainer_of(workload, GPU, swap_blocks=6, **{setting: True})
    loss, gradient = errors(gradients(workload, trainer), expected)
    print(f"{setting}: loss {loss:.3%}, gradient {gradient:.2%}")
    assert loss < 0.01 and gradient < most


def test_the_host_never_waits_inside_a_pass(workload):
    trainer = trainer_of(workload, GPU, checkpointing="offload", swap_blocks=6)
    share = rank_batch_of(workload, trainer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, losses = trainer.backward(1, share)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses["velocity"].isfinite().all()


def test_streaming_and_offloading_hide_behind_computation(workload):
    workload = replace(workload, frames=81)
    step = stepper(workload, trainer_of(workload, GPU, checkpointing="offload", swap_blocks=6, batch=1))
    step()
    found = exposure_of(step, torch.device(GPU))
    print(found)
    for kind in ("copies to the GPU", "copies to the host"):
        _, seconds, exposed = found.transfers[kind]
        assert exposed < 0.2 * seconds
    assert found.idle < 0.1 * found.seconds


def test_inputs_of_several_pages_come_back_whole(workload, expected, monkeypatch):
    monkeypatch.setattr(transfer, "PAGE_BYTES", 8 << 20)
    trainer = trainer_of(workload, GPU, checkpointing="offload", swap_blocks=6, faster_blocks=2)
    for _ in range(2):
        loss, gradient = errors(gradients(workload, trainer), expected)
        assert loss == 0 and gradient < 0.005


@pytest.mark.parametrize(("level", "frames"), [("none", 9), ("attention", 45), ("offload", 117)])
def test_the_forecast_is_near_the_peak(workload, level, frames):
    workload, before = replace(workload, frames=frames), torch.cuda.memory_allocated()
    trainer = trainer_of(workload, GPU, checkpointing=level, batch=1)
    torch.cuda.reset_peak_memory_stats()
    stepper(workload, trainer)()
    measured = torch.cuda.max_memory_allocated() - before
    forecast = Forecaster(workload, torch.bfloat16, 1).peak(trainer.settings, ParallelSettings()).total
    print(f"{workload}, {level}: forecast {forecast / 1e9:.2f} GB, measured {measured / 1e9:.2f} GB")
    assert forecast == pytest.approx(measured, rel=0.15)


def test_the_memory_check_meets_a_lack_of_memory(workload):
    trainer = trainer_of(workload, GPU)
    torch.cuda.empty_cache()
    whole = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1e9) / whole)
    try:
        with pytest.raises(InputError, match="checkpointing=attention"):
            check_step_memory(trainer, workload)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_compiled_blocks_agree_and_serve_other_shapes(workload, expected):
    trainer = trainer_of(workload, GPU, compile=True, checkpointing="attention")
    assert max(errors(gradients(workload, trainer), expected)) < 0.02
    other = replace(workload, size=(480, 640), frames=9)
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = gradients(other, trainer, (30, 17))
    assert max(errors(ours, gradients(other, trainer_of(other, GPU), (30, 17)))) < 0.02


def test_fp8_kernels_give_what_the_same_rounding_does_in_bfloat16(workload, expected, monkeypatch):
    if not quantization.has_fp8_kernels(torch.device(GPU)):
        pytest.skip("this GPU has no fp8 kernels")
    trainer = trainer_of(workload, GPU, fp8=True, fp8_products=True)
    ours = gradients(workload, trainer)
    loss, gradient = errors(ours, expected)
    print(f"fp8_products: loss {loss:.3%}, gradient {gradient:.2%}")
    assert loss < 0.01 and gradient < 0.1
    layer = next(each for each in trainer.network.modules() if getattr(each, "fp8_products", False))
    tokens, results = torch.randn(2, 77, layer.in_features, device=GPU, requires_grad=True), []
    grad = torch.randn(2, 77, layer.out_features, device=GPU, dtype=torch.bfloat16)
    for kernels in (True, False):
        monkeypatch.setattr(quantization, "has_fp8_kernels", lambda device, kernels=kernels: kernels)
        results.append([(output := layer(tokens)).float(), *torch.autograd.grad(output, tokens, grad)])
    assert max(errors(*results)) < 0.01


def test_8_bit_moments_follow_adamw(workload):
    moved = []
    for optimizer in ("adamw8bit", "adamw"):
        trainer = trainer_of(workload, GPU, optimizer=optimizer, learning_rate=1e-5)
        start = torch.nn.utils.parameters_to_vector(trainer.weights.values()).detach()
        share = rank_batch_of(replace(workload, frames=1), trainer)
        for step in range(1, 11):
            trainer.step(step, share)
        moved.append(torch.nn.utils.parameters_to_vector(trainer.weights.values()).detach() - start)
    (error,) = errors(moved[:1], moved[1:])
    print(f"adamw8bit: movement {error:.2%}")
    assert error < 0.1
