"""Given frames that sit clean inside a noisy sample."""

from collections.abc import Sequence

from torch import Tensor

from kinoloom.families.batch import Context


def pin_frames(latents: Tensor, contexts: Sequence[Context]) -> tuple[Tensor, Tensor | None]:
    """`Network.pin`, for a model whose conditions are all frames of its sample."""
    if not any(context.conditions for context in contexts):
        return latents, None
    pinned, free = latents.clone(), latents.new_ones(*latents.shape[:2], 1, latents.shape[3], 1, 1)
    for sample, context in enumerate(contexts):
        for condition in context.conditions:
            span = slice(condition.at, condition.at + condition.latents.shape[2])
            pinned[sample, :, :, span], free[sample, :, :, span] = condition.latents, 0
    return pinned, free
