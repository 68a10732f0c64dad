"""What is done in place of compiling, on a machine that cannot."""

import pytest
import torch

from kinoloom.engine.memory import adamw8bit
from kinoloom.engine.memory.checkpointing import Checkpointer
from kinoloom.families import compiling
from kinoloom.families.kandinsky5 import nabla


@pytest.fixture(autouse=True)
def _asked_afresh():
    compiling.can_compile.cache_clear()
    yield
    compiling.can_compile.cache_clear()


@pytest.mark.parametrize(("system", "package"), [("win32", "triton-windows"), ("linux", "triton")])
def test_a_gpu_without_triton_is_told_once_what_to_install(monkeypatch, capsys, system, package):
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "find_spec", lambda name: None)
        patch.setattr(compiling.sys, "platform", system)
        assert [compiling.can_compile("cuda", "it is slower") for _ in range(2)] == [False, False]
    assert capsys.readouterr().err.count(f"so it is slower. To change that, `pip install {package}`") == 1


class OnGpu(torch.Tensor):
    is_cuda = True


def nabla_attention(kind):
    query, key, value = torch.randn(3, 1, 3 * nabla.BLOCK, 2, 16).as_subclass(kind)
    return nabla.Nabla(torch.eye(3, dtype=torch.bool), keep=0.5)(query, key, value)


def adamw8bit_step(kind):
    weight, grad = torch.randn(64, 64), torch.randn(64, 64).as_subclass(kind)
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.01, "eps": 1e-8}
    adamw8bit.update(weight, grad, torch.zeros(()), adamw8bit.initial_state(weight), **options)
    return weight


@pytest.mark.parametrize(("work", "warning"), [(nabla_attention, "so NABLA masks"), (adamw8bit_step, "so adamw8bit")])
def test_a_gpu_without_triton_compiles_nothing_and_gets_the_same_result(monkeypatch, capsys, work, warning):
    monkeypatch.setattr(compiling, "find_spec", lambda name: None)
    monkeypatch.delattr(nabla, "_flex")
    monkeypatch.delattr(adamw8bit, "_fused_step")
    torch.manual_seed(0)
    expected = work(torch.Tensor)
    torch.manual_seed(0)
    torch.testing.assert_close(work(OnGpu).as_subclass(torch.Tensor), expected)
    assert warning in capsys.readouterr().err


def test_a_cpu_needs_its_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not compiling.can_compile("cpu", "it is slower")
    assert "no-such-compiler is not installed" in capsys.readouterr().err


@pytest.mark.parametrize("level", ["none", "attention", "full"])
def test_nabla_in_strips_has_the_results_and_gradients_of_its_whole_mask(level):
    inputs = [torch.randn(1, 2, 5 * nabla.BLOCK, 16, requires_grad=True) for _ in range(3)]
    chosen = (torch.rand(1, 2, 5, 5) < 0.4) | torch.eye(5, dtype=torch.bool)
    two_rows = 2 * 2 * 5 * nabla.BLOCK**2
    block = Checkpointer(level, torch.device("cpu"))
    whole = nabla.masked(*inputs, chosen)
    strips = block(lambda *tensors: nabla.masked_in_strips(*tensors, chosen, two_rows), *inputs)
    torch.testing.assert_close(strips, whole)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (strips, whole)))
