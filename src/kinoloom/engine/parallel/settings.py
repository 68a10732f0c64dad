"""The `[parallel]` table."""

from pydantic import PositiveInt

from kinoloom.core.errors import InputError
from kinoloom.core.settings import Settings
from kinoloom.core.settings.marks import KeepsStep


class ParallelSettings(Settings):
    """How ranks share the work. A run may change it, and its number of ranks, at any restart."""

    sequence: KeepsStep[PositiveInt] = 1
    """Ranks that share each sample's tokens. The rest are data parallel."""
    head_groups: KeepsStep[PositiveInt] = 1
    """With `sequence`, exchange each rank's heads in up to this many groups, one while attention runs on another."""
    shard: KeepsStep[PositiveInt | None] = None
    """Ranks that share one copy of the weights: by default all. A node's worth is hybrid sharding, and 1 replicates."""
    timeout_minutes: KeepsStep[PositiveInt] = 120
    """How long ranks wait for one another, other than for downloads, hashing and loading, which take what they take."""

    def check(self, ranks: int, heads: int) -> None:
        shards = [size for size in range(1, ranks + 1) if ranks % size == 0]
        sequences = [size for size in shards if heads % size == 0]
        if self.sequence not in sequences:
            fault = f"parallel.sequence = {self.sequence} must divide the {ranks} rank(s) and the model's {heads} heads"
        elif self.shard is not None and self.shard not in shards:
            fault = f"parallel.shard = {self.shard} must divide the {ranks} rank(s)"
        else:
            return
        raise InputError(
            f"{fault}. Layouts that work here: sequence = {', '.join(map(str, sequences))}, "
            f"each with shard = {', '.join(map(str, shards))}."
        )
