"""The order of copies and computation, on a copy stream that does nothing until something waits for it."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch

from kinoloom.engine.memory import transfer
from kinoloom.engine.memory.checkpointing import Checkpointer
from kinoloom.engine.memory.swapping import frozen_layers
from tests.engine.memory.networks import LORA, errors, gradients, trainer_of, workload_of


@pytest.fixture
def log(monkeypatch):
    """Each copy that is started or waited for, as (what, target). Until it is waited for, its target holds NaN."""
    entries = []

    def copy(stream, targets, sources):
        queue = vars(stream).setdefault("queue", deque())
        queue.append(pair := ([each.fill_(torch.nan) for each in targets], list(sources)))
        entries.append(("start", targets[0]))

        def finish(who):
            entries.append((who, pair[0][0]))
            while any(each is pair for each in queue):
                torch._foreach_copy_(*queue.popleft())

        return SimpleNamespace(wait=lambda: finish("wait"), synchronize=lambda: finish("host waits"))

    monkeypatch.setattr(transfer.CopyStream, "copy", copy)
    return entries


def note_blocks(trainer, log):
    for number, block in enumerate(trainer.network.blocks()):
        block.attn.register_forward_pre_hook(lambda *_, number=number: log.append(("block", number)))


def test_an_offloaded_input_comes_back_a_block_ahead_and_the_last_stays(log):
    workload = workload_of(lora=LORA)
    trainer = trainer_of(workload, checkpointing="offload")
    note_blocks(trainer, log)
    gradients(workload, trainer)
    copies = [id(target) for what, target in log if what == "start"]
    names = dict(zip(copies, ["out 0", "out 1", "out 2", "out 3", "in 2", "in 1", "in 0"], strict=True))
    assert ", ".join(f"{what} {names.get(id(each), each)}" for what, each in log) == (
        "start out 0, block 0, wait out 0, start out 1, block 1, wait out 1, start out 2, block 2, wait out 2, "
        "start out 3, block 3, start in 2, wait out 3, block 3, start in 1, wait in 2, block 2, "
        "start in 0, wait in 1, block 1, wait in 0, block 0"
    )


def test_an_input_that_backward_will_not_read_is_not_fetched(log):
    checkpointer, scale = Checkpointer("offload", torch.device("cpu")), torch.ones(3, requires_grad=True)
    frozen = checkpointer(torch.sin, torch.ones(3))
    checkpointer(torch.sin, checkpointer(torch.mul, frozen, scale)).sum().backward()
    assert [what for what, _ in log].count("start") == 3 + 1
    torch.testing.assert_close(scale.grad, frozen.cos() * frozen)


@pytest.mark.parametrize("faster_blocks", [0, 2])
def test_nothing_is_read_or_overwritten_before_its_copy_ends(log, monkeypatch, faster_blocks):
    monkeypatch.setattr(transfer, "PAGE_BYTES", 4096)  # so that tensors are split, and the ring goes round
    workload = workload_of(lora=LORA)
    expected = gradients(workload, trainer_of(workload))
    trainer = trainer_of(workload, checkpointing="offload", swap_blocks=4, faster_blocks=faster_blocks)
    for _ in range(2):
        assert errors(gradients(workload, trainer), expected) == [0, 0]


def test_weights_run_a_block_ahead_and_the_host_waits_only_for_old_copies(log, monkeypatch):
    monkeypatch.setattr(transfer, "PAGE_BYTES", 32768)
    workload = workload_of(lora=LORA)
    trainer = trainer_of(workload, checkpointing="full", swap_blocks=4)
    gradients(workload, trainer)
    blocks = trainer.network.blocks()
    owners = {each.weight.untyped_storage(): n for n, block in enumerate(blocks) for each in frozen_layers(block)}
    note_blocks(trainer, log)

    def ahead_of_each_block(work):
        """For each block that runs, those whose copies were started since the one before."""
        log.clear()
        work()
        found, started = [], set()
        for what, each in log:
            if what == "block":
                found.append((each, sorted(started)))
                started = set()
            elif what == "start":
                started.add(owners[each.untyped_storage()])
            elif what == "host waits":  # such a copy follows the latest block, so the GPU would run dry
                assert owners[each.untyped_storage()] not in started
        return found

    step = ahead_of_each_block(lambda: gradients(workload, trainer))
    assert step == [(0, []), (1, [2]), (2, [3]), (3, []), (3, []), (2, [1]), (1, [0]), (0, [])]
    assert "host waits" in dict(log)

    sample = workload.sample(trainer.network)
    inputs = sample.latents[None], torch.tensor([0.5]), [sample.conditioning]
    with torch.no_grad():
        denoising = ahead_of_each_block(lambda: [trainer.network(*inputs) for _ in range(2)])
    assert denoising == [(0, []), (1, [2]), (2, [3]), (3, [0]), (0, [1]), (1, [2]), (2, [3]), (3, [0])]
