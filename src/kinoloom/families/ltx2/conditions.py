"""How a task's inputs are prepared for LTX-2's VAE."""

from dataclasses import dataclass, replace

from kinoloom.core.errors import InputError
from kinoloom.data.specs import ConditionInput, FrameSlice, Pixels
from kinoloom.io.media.write import compressed


@dataclass(frozen=True)
class Compression:
    """The `Effect` of H.264 on an image. The model learned from video frames, and barely moves a cleaner picture."""

    crf: int

    def __call__(self, pixels: Pixels) -> Pixels:
        return compressed(pixels, self.crf)

    def stored(self) -> str:
        return f"x264 crf {self.crf}"


def prepared(condition: ConditionInput, crf: int, downscale: int) -> FrameSlice:
    """A condition's frames as the model takes them: an image compressed, and an aligned video made smaller."""
    if condition.weight != 1:
        raise InputError(
            f"The control {condition.name} has the weight {condition.weight:g}, but LTX-2 takes a control whole; leave "
            "the weight out."
        )
    (frame_slice,) = condition.slices
    if condition.kind == "aligned":
        return _shrunk(frame_slice, downscale)
    return replace(frame_slice, effect=Compression(crf)) if crf and frame_slice.stream.still else frame_slice


def _shrunk(frame_slice: FrameSlice, by: int) -> FrameSlice:
    (width, height), inset, mask = frame_slice.size, frame_slice.inset, frame_slice.mask
    return replace(
        frame_slice,
        size=(width // by, height // by),
        inset=inset and (max(inset[0] // by, 1), max(inset[1] // by, 1)),
        mask=mask and _shrunk(mask, by),
    )
