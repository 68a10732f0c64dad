"""The 8-bit optimizer against torchao's, whose codes are those in the first release's checkpoints."""

import pytest
import torch
from torchao.optim import AdamW8bit

from kinoloom.engine.memory import adamw8bit

OPTIONS = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.1}


def gradients(steps):
    """Their sizes span more decades than the codes do, and one block has none."""
    grads = torch.randn(steps, 32, 512) * torch.logspace(-8, 0, 512)[torch.randperm(512)]
    grads[:, 0, :256] = 0
    return grads


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_codes_and_scales_are_those_of_torchao(dtype):
    theirs = torch.nn.Parameter(torch.randn(32, 512, dtype=dtype))
    optimizer = AdamW8bit([theirs], lr=0.01, weight_decay=0.1)
    weight = theirs.detach().clone()
    state = adamw8bit.initial_state(weight.float())
    for count, grad in enumerate(gradients(6).to(dtype)):
        theirs.grad = grad
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        adamw8bit.update(weight, grad, torch.tensor(float(count)), state, **OPTIONS)
        assert torch.equal(weight, theirs)
        for part, name, signed in (("mean", "exp_avg", True), ("square", "exp_avg_sq", False)):
            moment = optimizer.state[theirs][name]
            assert torch.equal(adamw8bit._levels(signed, weight.device), moment.qmap)
            assert torch.equal(state[f"{part}_scale"].flatten(), moment.scale)
            assert torch.equal(state[part], moment.codes)


@pytest.mark.slow
def test_the_compiled_step_is_the_plain_one(monkeypatch):
    start, grads, results = torch.randn(32, 512), gradients(3), []
    for step in (adamw8bit._step, adamw8bit._fused_step()):
        monkeypatch.setattr(adamw8bit, "_step", step)
        weight, count = start.clone(), torch.zeros(())
        state = adamw8bit.initial_state(weight)
        for grad in grads:
            adamw8bit.update(weight, grad, count, state, **OPTIONS)
        results.append(weight - start)
    assert (results[1] - results[0]).norm() < 1e-3 * results[0].norm()
