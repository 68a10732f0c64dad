"""Applying a function to whole matrices that FSDP has sharded by rows, with each matrix computed on one rank."""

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
    """Apply `function` to the unsharded matrices and return this rank's rows of the results, in two all-to-alls.

    `shards[i]` is this rank's rows of a matrix of `shapes[i]`. Matrix i is owned by rank i mod the world size. The
    owner collects its rows from its own shard group, and sends the result's rows to every HSDP replica.

    With 4 ranks as 2 replicas of 2 shards, rank 3 owns matrices 3, 7, 11..., collects them from ranks 2 and 3, and
    sends the top half of each result to ranks 0 and 2 and the bottom half to ranks 1 and 3.
    """
    if mesh is None:
        return function(list(shards))
    ranks, shard_count, me = mesh.size(), mesh.size(1), dist.get_rank()
    owned = [range(owner, len(shards), ranks) for owner in range(ranks)]
    shard_group = range(me - me % shard_count, me - me % shard_count + shard_count)

    def rows(matrix: int, rank: int) -> slice:  # as FSDP splits them
        total = shapes[matrix][0]
        each = -(-total // shard_count)
        return slice(min(rank % shard_count * each, total), min((rank % shard_count + 1) * each, total))

    def size(matrix: int, rank: int) -> int:
        return (rows(matrix, rank).stop - rows(matrix, rank).start) * shapes[matrix][1:].numel()

    pieces = _exchange(
        [[shards[matrix] for matrix in owned[rank]] if rank in shard_group else [] for rank in range(ranks)],
        [[size(matrix, rank) for matrix in owned[me]] if rank in shard_group else [] for rank in range(ranks)],
        shards[0],
    )
    whole = [
        torch.cat([pieces[rank][index] for rank in shard_group]).view(shapes[matrix])
        for index, matrix in enumerate(owned[me])
    ]
    results = list(zip(owned[me], function(whole), strict=True))
    pieces = _exchange(
        [[result[rows(matrix, rank)] for matrix, result in results] for rank in range(ranks)],
        [[size(matrix, me) for matrix in owned[rank]] for rank in range(ranks)],
        shards[0],
    )
    return [pieces[matrix % ranks][matrix // ranks].view(shard.shape) for matrix, shard in enumerate(shards)]


def _exchange(sends: list[list[Tensor]], receives: list[list[int]], like: Tensor) -> list[list[Tensor]]:
    """All-to-all: send `sends[r]` to rank r, and get from it flat tensors of the sizes in `receives[r]`."""
    outgoing = torch.cat([like.new_empty(0), *(tensor.flatten() for tensors in sends for tensor in tensors)])
    totals = list(map(sum, receives))
    incoming = like.new_empty(sum(totals))
    dist.all_to_all_single(incoming, outgoing, totals, [sum(tensor.numel() for tensor in each) for each in sends])
    parts = zip(incoming.split(totals), receives, strict=True)
    return [list(part.split(sizes)) if sizes else [] for part, sizes in parts]
