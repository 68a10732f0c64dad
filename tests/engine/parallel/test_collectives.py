"""Which collectives a sharded step runs, and in what order."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from benchmarks.common import peak_bytes
from benchmarks.models import make_trainer
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.trainer import RankBatch
from kinoloom.families.attention import SelfAttention, SequenceGroup, attend
from tests.engine.memory.networks import workload_of
from tests.engine.parallel.ranks import on_ranks


def all_gathers(work):
    with torch.autograd.profiler.profile() as profile:
        work()
    return sum(event.name() == "c10d::_allgather_base_" for event in profile.kineto_results.events())


def gathered(network):
    """Which of the root and the blocks are gathered."""
    return [type(next(each.parameters())) is torch.nn.Parameter for each in (network, *network.blocks())]


def gather_no_more_than_needed():
    workload = workload_of()
    trainer = make_trainer(workload, batch=4, checkpointing="full")
    network, sample = trainer.network, workload.sample(trainer.network)
    # Of four blocks, the last is not gathered again in backward, nor are the root and the first in the second pass.
    assert all_gathers(lambda: trainer.step(1, RankBatch([sample] * 2, sample, 2))) == (1 + 4 + 3) + (3 + 3)
    assert gathered(network) == [False] * 5
    with torch.no_grad():
        network(sample.latents[None], torch.ones(1), [sample.conditioning])
    assert gathered(network) == [True] + [False] * 4


def overlap_groups_of_heads():
    sequence, order, all_to_all = (
        World(torch.device("cpu"), ParallelSettings(sequence=2)).sequence,
        [],
        dist.all_to_all_single,
    )

    class Late:
        """An all-to-all that moves nothing until it is waited for."""

        def __init__(self, received, *arguments):
            order.append("start")
            self.arguments = received.fill_(torch.nan), *arguments[:-1]

        def wait(self):
            order.append("wait")
            all_to_all(*self.arguments)

    def kernel(*inputs):
        order.append("attend")
        result = attend(*inputs)
        result.register_hook(lambda _: order.append("attend"))
        return result

    def result_and_gradients(groups):
        attention = SelfAttention(replace(sequence, head_groups=groups), (7, 3), kernel=kernel)
        result = attention(*inputs)
        return [result, *torch.autograd.grad(result.square().sum(), inputs)]

    torch.manual_seed(sequence.rank)
    inputs = [torch.randn(2, (6, 4)[sequence.rank], 6, 8, requires_grad=True) for _ in range(3)]
    expected = result_and_gradients(1)
    for groups in (2, 9):
        assert all(map(torch.equal, result_and_gradients(groups), expected))
    order.clear()
    dist.all_to_all_single = Late
    assert all(map(torch.equal, result_and_gradients(2), expected))
    assert " ".join(order) == " ".join(["start start wait attend start wait attend start wait wait"] * 2)


def both():
    gather_no_more_than_needed()
    overlap_groups_of_heads()


def test_ranks_skip_the_all_gathers_that_nothing_hides_and_overlap_their_all_to_alls():
    on_ranks(2, both)


@pytest.mark.parametrize("groups", [2, 4])
def test_groups_of_heads_take_no_more_memory_than_the_one_that_is_forecast(groups):
    inputs = [torch.randn(1, 128, 8, 32, requires_grad=True) for _ in range(3)]

    def peak(groups):
        attention = SelfAttention(SequenceGroup(size=2, head_groups=groups), (256,))
        return peak_bytes(lambda: torch.autograd.grad(attention(*inputs).sum(), inputs))

    assert peak(groups) <= peak(1)
