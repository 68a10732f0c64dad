"""Work on whole matrices whose rows are spread over ranks, with each matrix done once."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def map_whole(
    function: Callable[[list[Tensor]], list[Tensor]],
    shards: Sequence[Tensor],
    shapes: Sequence[torch.Size],
    mesh: DeviceMesh | None,
) -> list[Tensor]:
    """This rank's rows of `function` of the whole matrices, in two collectives.

    Matrix i belongs to rank i mod the rank count. The owner collects its rows from within its own replica, and sends
    the result to every replica.
    """
    if mesh is None:
        return function(list(shards))
    ranks, group, me = mesh.size(), mesh.size(1), dist.get_rank()
    owned = [range(owner, len(shards), ranks) for owner in range(ranks)]
    near = range(me - me % group, me - me % group + group)

    def rows(matrix: int, rank: int) -> slice:  # as FSDP cuts them
        total = shapes[matrix][0]
        each = -(-total // group)
        return slice(min(rank % group * each, total), min((rank % group + 1) * each, total))

    def size(matrix: int, rank: int) -> int:
        return (rows(matrix, rank).stop - rows(matrix, rank).start) * shapes[matrix][1]

    pieces = _exchange(
        [[shards[matrix] for matrix in owned[rank]] if rank in near else [] for rank in range(ranks)],
        [[size(matrix, rank) for matrix in owned[me]] if rank in near else [] for rank in range(ranks)],
        shards[0],
    )
    whole = [
        torch.cat([pieces[rank][place] for rank in near]).view(shapes[matrix]) for place, matrix in enumerate(owned[me])
    ]
    results = list(zip(owned[me], function(whole), strict=True))
    pieces = _exchange(
        [[result[rows(matrix, rank)] for matrix, result in results] for rank in range(ranks)],
        [[size(matrix, me) for matrix in owned[rank]] for rank in range(ranks)],
        shards[0],
    )
    return [pieces[matrix % ranks][matrix // ranks].view(shard.shape) for matrix, shard in enumerate(shards)]


def _exchange(sends: list[list[Tensor]], receives: list[list[int]], like: Tensor) -> list[list[Tensor]]:
    """Send tensors to each rank, and get from each rank flat tensors of known sizes."""
    outgoing = torch.cat([like.new_empty(0), *(tensor.flatten() for tensors in sends for tensor in tensors)])
    totals = list(map(sum, receives))
    incoming = like.new_empty(sum(totals))
    dist.all_to_all_single(incoming, outgoing, totals, [sum(tensor.numel() for tensor in each) for each in sends])
    parts = zip(incoming.split(totals), receives, strict=True)
    return [list(part.split(sizes)) if sizes else [] for part, sizes in parts]
