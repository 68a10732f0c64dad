"""Given frames that sit clean inside a noisy sample."""

from collections.abc import Sequence

from torch import Tensor

from kinoloom.families.batch import Context


def pin_frames(latents: Tensor, contexts: Sequence[Context]) -> tuple[Tensor, Tensor | None]:
    """`Network.pin`, for a model that takes all its given frames so."""
    givens = [(sample, each) for sample, context in enumerate(contexts) for each in context.conditions]
    if not (frames := [(sample, each) for sample, each in givens if each.kind == "frames"]):
        return latents, None
    pinned, free = latents.clone(), all_free(latents)
    for sample, given in frames:
        span = slice(given.at, given.at + given.latents.shape[2])
        pinned[sample, :, :, span], free[sample, :, :, span] = given.latents, 0
    return pinned, free


def all_free(latents: Tensor) -> Tensor:
    """The mask of samples in which no frame is given."""
    return latents.new_ones(*latents.shape[:2], 1, latents.shape[3], 1, 1)
