"""Multiplying by frozen weights in fp8."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kinoloom.core.errors import InputError
from kinoloom.engine.memory import quantization
from kinoloom.engine.memory.quantization import SCHEMES, QuantizedLinear, multiply_in_fp8
from tests.engine.memory.networks import LORA, errors, gradients, rank_batch_of, trainer_of, workload_of

CPU = torch.device("cpu")


def layer_of(inputs, outputs, dtype=torch.float32):
    """A layer in fp8 whose rows differ in range by a factor of a thousand."""
    torch.manual_seed(0)
    layer = nn.Linear(inputs, outputs, dtype=dtype).requires_grad_(False)
    weight = layer.weight * torch.logspace(-2, 1, outputs)[:, None]
    QuantizedLinear.adopt(layer, SCHEMES["fp8"], as_stored=False)
    layer.weight.copy_(layer.take(weight, CPU))
    multiply_in_fp8(layer, CPU)
    return layer


def both_ways(layer, tokens, function=None):
    output = (function or layer)(tokens.requires_grad_())
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output.float(), torch.autograd.grad(output, tokens, grad)[0].float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_token_is_rounded_by_under_4_percent_whatever_its_range(dtype):
    layer = layer_of(64, 256, dtype)
    tokens = (torch.randn(3, 40, 64) * torch.tensor([1e-3, 1, 1e4])[:, None, None]).to(dtype)
    tokens[0, 0] = 0
    exact = both_ways(layer, tokens, lambda x: F.linear(x, layer.decoded(layer.weight), layer.bias))
    for ours, theirs in zip(both_ways(layer, tokens), exact, strict=True):
        assert all(0 < each < 0.04 for each in errors(ours, theirs))


def test_torchs_kernel_gets_the_layouts_of_a_gpu_and_gives_the_same(monkeypatch):
    layer, tokens, calls = layer_of(32, 48), torch.randn(32, 7, 2).permute(2, 1, 0), []
    widened, kernel = both_ways(layer, tokens), torch._scaled_mm

    def as_on_a_gpu(a, b, *scales, **options):
        calls.append((a.is_contiguous(), b.t().is_contiguous(), a.dtype, b.dtype))
        return kernel(a, b, *scales, **options)

    monkeypatch.setattr(quantization, "has_fp8_kernels", lambda device: True)
    monkeypatch.setattr(torch, "_scaled_mm", as_on_a_gpu)
    assert max(errors(both_ways(layer, tokens), widened)) < 1e-5
    assert calls == [(True, True, torch.float8_e4m3fn, torch.float8_e4m3fn)] * 2


@pytest.mark.parametrize(("inputs", "shape"), [(24, (1, 5, 24)), (32, (1, 32))], ids=["unaligned", "modulation"])
def test_what_the_kernels_cannot_take_or_would_not_speed_is_not_rounded(inputs, shape):
    layer, tokens = layer_of(inputs, 32), torch.randn(shape)
    assert torch.equal(layer(tokens), F.linear(tokens, layer.decoded(layer.weight), layer.bias))


def test_an_adapters_gradient_moves_little_and_it_learns(capsys):
    workload = workload_of(lora=LORA)
    keys = {"fp8": True, "fp8_products": True, "learning_rate": 1e-2}
    plain, narrow = trainer_of(workload), trainer_of(workload, **keys)
    assert "is slower here" in capsys.readouterr().err
    ours = gradients(workload, narrow)
    loss, gradient = errors(ours, gradients(workload, plain))
    print(f"fp8_products: loss {loss:.2%}, gradient {gradient:.2%}")
    assert loss < 0.01 and 0 < gradient < 0.1
    assert errors(ours, gradients(workload, trainer_of(workload, fp8=True)))[1] > 0.01
    tight = trainer_of(workload, checkpointing="full", swap_blocks=4, **keys)
    assert errors(gradients(workload, tight), ours) == [0, 0]
    losses = [narrow.step(step, rank_batch_of(workload, narrow)).loss for step in range(1, 6)]
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("nf4", [False, True])
def test_it_is_refused_without_fp8_weights(nf4):
    with pytest.raises(InputError, match=r"add train\.fp8=true"):
        trainer_of(workload_of(lora=LORA), nf4=nf4, fp8_products=True)
