"""The benchmarks of what a step's transfers cost."""

from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from benchmarks import collectives
from benchmarks.exposure import OPTIMIZER, Exposure, spans_of
from kinoloom.engine.parallel.settings import ParallelSettings
from tests.engine.memory.networks import LORA, workload_of
from tests.engine.parallel.ranks import on_ranks


def event(name, start, end, device=DeviceType.CUDA, annotation=False):
    values = {"name": name, "start_ns": start * 10**9, "end_ns": end * 10**9}
    values |= {"device_type": device, "is_user_annotation": annotation}
    return SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()})


def test_a_transfer_is_exposed_while_no_kernel_computes():
    events = [
        event("aten::mm", 0, 20, DeviceType.CPU),
        event("FSDP::pre_forward", 0, 20, annotation=True),
        event("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", 0, 3),
        event("nvjet_tst_128x256", 2, 6),
        event("Memcpy HtoD (Pinned -> Device)", 3, 5),
        event("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", 5, 8),
        event("Memcpy DtoD (Device -> Device)", 7, 9),
        event(OPTIMIZER, 11, 14, DeviceType.CPU, annotation=True),
        event("ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)", 12, 14),
    ]
    transfers = {"all-gather": (2, 6, 3), "copies to the GPU": (1, 2, 0), "the optimizer's all-to-all": (1, 2, 2)}
    assert Exposure.of(spans_of(events, on_gpu=True)) == Exposure(14, 3, transfers)


def test_the_layouts_suit_any_number_of_ranks():
    for ranks in range(2, 17):
        for layout in collectives.layouts(ranks, 40):
            layout.check(ranks, 40)
    assert [(each.shard, each.sequence, each.head_groups) for each in collectives.layouts(8, 40)] == [
        *[(shard, 1, 1) for shard in (8, 1, 4)],
        *[(None, 4, groups) for groups in (1, 2, 5)],
    ]


def measure_a_step():
    found = collectives.measure(workload_of(lora=LORA), torch.device("cpu"), ParallelSettings(sequence=2)).transfers
    counts = {kind: count for kind, (count, _, _) in found.items()}
    assert (counts["all-gather"], counts["reduce-scatter"], counts["the optimizer's all-to-all"]) == (14, 8, 2)
    assert counts["all-to-all"] == 2 * (4 * 6 + 2)  # a block has two each time that it runs, and in backward
    assert all(0 < exposed <= seconds + 1e-9 for _, seconds, exposed in found.values())


@pytest.mark.slow
def test_each_of_gloos_collectives_is_found():
    on_ranks(2, measure_a_step)
