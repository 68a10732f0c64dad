"""What saves time or memory without changing a result."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from kinoloom.core.errors import InputError
from kinoloom.engine.memory.checkpointing import levels_of
from kinoloom.engine.memory.swapping import frozen_layers
from kinoloom.engine.memory.transfer import CopyStream
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.families import kernels
from kinoloom.families.attention import attend
from tests.engine.memory.networks import LORA, errors, gradients, trainer_of, workload_of


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__.partition(".")[0])
        return func(*args, **(kwargs or {}))


def reference_varlen(query, key, value, query_starts, key_starts, most_queries, most_keys):
    """What torch documents for `varlen_attn`, which runs only on a GPU."""
    assert (most_queries, most_keys) == (query_starts.diff().max(), key_starts.diff().max())
    spans = zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    rows = [[x.transpose(0, 1) for x in (query[a:b], key[c:d], value[c:d])] for (a, b), (c, d) in spans]
    return torch.cat([F.scaled_dot_product_attention(*row).transpose(0, 1) for row in rows])


@pytest.mark.parametrize(
    ("keys", "call"), [(12, attend), (1100, attend), (12, lambda *inputs: kernels.packed(reference_varlen, *inputs))]
)
def test_unequal_samples_attend_as_under_a_dense_mask(keys, call):
    inputs = [torch.randn(3, tokens, 2, 8, dtype=torch.float64, requires_grad=True) for tokens in (7, keys, keys)]
    valid = [keys - 5, keys, 1]
    mask = (torch.arange(keys) < torch.tensor(valid)[:, None])[:, None, None]
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), mask).transpose(1, 2)
    result = call(*inputs, valid)
    ours, theirs = ([x, *torch.autograd.grad(x.square().sum(), inputs)] for x in (result, expected))
    assert max(errors(ours, theirs)) < 1e-5


@pytest.mark.parametrize(
    ("generation", "cudnn", "flash_3", "name"),
    [
        (9, True, True, kernels.FLASH_3),
        (9, True, False, kernels.CUDNN),
        (10, True, True, kernels.CUDNN),
        (9, False, False, kernels.FLASH_2),
        (8, True, True, kernels.FLASH_2),
        (7, True, False, kernels.DEFAULT),
    ],
)
def test_the_backend_suits_the_gpu(generation, cudnn, flash_3, name):
    assert kernels.fastest(generation, cudnn=cudnn, flash_3=flash_3) == name


def test_a_flash_attention_3_that_torch_refuses_is_passed_over(tmp_path, monkeypatch, capsys):
    (tmp_path / "flash_attn_interface.py").write_text("")  # like early builds, it registers no operators
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    assert kernels.choose_backend.__wrapped__(torch.device("cuda"), torch.bfloat16) == kernels.CUDNN
    assert "FlashAttention 3 is installed but not used" in capsys.readouterr().err


def test_checkpointing_and_swapping_change_no_gradient(adapted):
    plain = trainer_of(adapted)
    captions = (5, 5) if adapted.family.settings.family == "cosmos" else (5, 9)
    expected, blocks = gradients(adapted, plain, captions), len(plain.network.blocks())
    for level, swap in [("attention", 0), ("full", 0), ("offload", blocks), ("none", blocks)]:
        trainer = trainer_of(adapted, checkpointing=level, swap_blocks=swap)
        for _ in range(2):
            assert errors(gradients(adapted, trainer, captions), expected) == [0, 0], level


@pytest.mark.parametrize(("level", "again"), [("none", 0), ("attention", 0), ("full", 4), ("offload", 4)])
def test_only_the_tighter_levels_attend_again(level, again):
    workload = workload_of()
    trainer = trainer_of(workload, checkpointing=level)
    with Calls() as calls:
        gradients(workload, trainer)
    assert calls.names.count("_scaled_dot_product_flash_attention_for_cpu") == 5 + again  # the refiner has one


def test_faster_blocks_attend_once_and_change_no_gradient():
    workload = workload_of(lora=LORA)
    with Calls() as calls:
        ours = gradients(workload, trainer_of(workload, checkpointing="full", faster_blocks=3))
    assert calls.names.count("_scaled_dot_product_flash_attention_for_cpu") == 5 + 1
    assert errors(ours, gradients(workload, trainer_of(workload))) == [0, 0]
    assert levels_of(6, "full", 2) == ["full", "full", "attention"] * 2
    with pytest.raises(InputError, match="has 4 blocks"):
        trainer_of(workload, faster_blocks=5)


def test_nothing_before_the_first_lora_gets_a_gradient():
    workload, wanted = workload_of(lora=LORA), []
    trainer = trainer_of(workload, checkpointing="full")
    trainer.network.blocks()[0].register_forward_pre_hook(
        lambda _, inputs: wanted.extend(each.requires_grad for each in inputs if isinstance(each, torch.Tensor))
    )
    gradients(workload, trainer)
    assert wanted == [False] * 3


def test_offloading_keeps_each_blocks_tokens_on_the_host(monkeypatch):
    homes = []
    monkeypatch.setattr(CopyStream, "pinned_like", lambda self, x: homes.append(torch.empty_like(x)) or homes[-1])
    workload = workload_of()
    trainer = trainer_of(workload, checkpointing="offload")
    expected = gradients(workload, trainer)
    assert [home.shape for home in homes] == [(2, workload.tokens, 64)] * 4

    trainer.network.register_forward_hook(lambda *_: homes[-2].zero_() is None or None)
    assert errors(gradients(workload, trainer), expected)[1] > 1e-3


def test_two_swapped_blocks_are_present_at_a_time_and_the_next_comes_early():
    workload = workload_of(lora=LORA)
    trainer = trainer_of(workload, checkpointing="full", swap_blocks=4)
    blocks, seen = trainer.network.blocks(), []

    def look(*_):
        seen.append([n for n, each in enumerate(blocks) if frozen_layers(each)[0].weight.untyped_storage().size()])

    for block in blocks:
        block.attn.register_forward_pre_hook(look)
    gradients(workload, trainer)
    assert seen == [[0, 1], [1, 2], [2, 3], [2, 3], [2, 3], [1, 2], [0, 1], [0, 1]]


def test_swapping_is_refused_where_it_cannot_work():
    with pytest.raises(InputError, match=r"add a \[lora\] table"):
        trainer_of(workload_of(), swap_blocks=3)
    with pytest.raises(InputError, match="has 4 blocks"):
        trainer_of(workload_of(lora=LORA), swap_blocks=5)
    with pytest.raises(InputError, match="needs a single rank"):
        TrainSettings(swap_blocks=3).check(ranks=2)


@pytest.mark.slow
def test_compiled_blocks_give_the_same_gradients_and_serve_every_shape(adapted, monkeypatch):
    # The compiler drops Kandinsky's rounding to bfloat16 and back, which moves its gradient by 8e-4.
    monkeypatch.setattr("kinoloom.families.kandinsky5.network._round", lambda x, dtype: x)
    torch.compiler.reset()
    plain, compiled = trainer_of(adapted), trainer_of(adapted, compile=True, fuse=True, checkpointing="attention")
    shapes = [((32, 32), 2, (5, 9)), ((64, 32), 1, (7, 7)), ((48, 80), 3, (11, 3))]
    for place, (size, strides, captions) in enumerate(shapes):
        captions = captions[:1] * 2 if adapted.family.settings.family == "cosmos" else captions  # it pads them all
        workload = replace(adapted, size=size, frames=1 + strides * adapted.family.geometry.temporal)
        with torch.compiler.set_stance("fail_on_recompile" if place else "default"):
            ours = gradients(workload, compiled, captions)
        assert max(errors(ours, gradients(workload, plain, captions))) < 1e-4
