"""Scoring a written video against its example, a few frames at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np

from kinoloom.core.geometry import Geometry
from kinoloom.data.controls.effects import effect
from kinoloom.data.index.clip import TARGET
from kinoloom.data.index.streams import loose_stream
from kinoloom.data.specs import ConditionInput, Example, FrameSlice, Pixels
from kinoloom.engine.sampling.videos import frames_of
from kinoloom.tools.evaluation import scores

Agreement = Callable[[Sequence[Pixels], str], float]

_FRAMES_SHOWN = 8
"""How many frames, evenly spread, are compared with the prompt."""


def score_video(
    path: Path, example: Example, geometry: Geometry, agreement: Agreement | None = None
) -> dict[str, float]:
    """Every score that applies to a video, as a mean over frames and views. Views lie side by side in the file."""
    spec = example.spec
    width, height = spec.size
    whole = FrameSlice(loose_stream(path, TARGET), (width * len(spec.captions), height), range(spec.frames), spec.fps)
    values = defaultdict(list)
    for view, prompt in enumerate(spec.captions):
        generated = replace(whole, effect=_Columns(view * width, (view + 1) * width))
        for name, value in _measures(generated, example, view, geometry):
            values[name].append(value)
        if agreement and prompt:
            shown = np.unique(np.linspace(0, spec.frames - 1, _FRAMES_SHOWN).round().astype(int))
            values["prompt_agreement"].append(agreement(list(frames_of(generated.pick(*shown))), prompt))
    # A PSNR comes from the error of all frames together, so that one perfect frame does not lift it.
    return {name: scores.psnr(fmean(each)) if "psnr" in name else fmean(each) for name, each in values.items()}


@dataclass(frozen=True)
class _Columns:
    """An effect that crops one view out of frames [T, H, V·W, 3]."""

    first: int
    stop: int

    def __call__(self, pixels: Pixels) -> Pixels:
        return pixels[:, :, self.first : self.stop]

    def stored(self) -> str:
        return f"Columns(first={self.first}, stop={self.stop})"


def _measures(generated: FrameSlice, example: Example, view: int, geometry: Geometry) -> Iterator[tuple[str, float]]:
    """(score's name, value) for each frame of one view. For a PSNR, the value is the mean squared error."""
    if example.targets:  # which may be shorter than the video
        for frame, target in zip(frames_of(generated), frames_of(example.targets[view]), strict=False):
            yield "psnr", scores.squared_error(frame, target)
            yield "ssim", scores.ssim(frame, target)
    for condition in example.spec.conditions:
        frame_slice = condition.slices[view]
        if condition.kind == "frames":
            first = min(condition.at * geometry.temporal, len(generated.frames) - 1)
            shown = generated.pick(*range(first, first + len(frame_slice.frames)))
            for frame, target in zip(frames_of(shown), frames_of(frame_slice), strict=True):
                yield "given_psnr", scores.squared_error(frame, target)
        elif condition.name == "edge":
            yield from (("edge_f1", scores.edge_f1(*pair)) for pair in _controls(generated, condition, view))
        elif condition.name == "blur":
            yield from (("blur_ssim", scores.ssim(*pair)) for pair in _controls(generated, condition, view))
    for pair in pairwise(frames_of(generated)):
        yield from zip(("motion", "flicker"), scores.motion_and_flicker(*pair), strict=True)


def _controls(generated: FrameSlice, condition: ConditionInput, view: int) -> Iterator[tuple[Pixels, Pixels]]:
    """For each frame, the control computed from the generated video, and the one that conditioned it.

    A control from a file is compared with the `medium` preset.
    """
    frame_slice = condition.slices[view]
    compute, masks = frame_slice.effect or effect(condition.name), frame_slice.mask and frames_of(frame_slice.mask)
    for frame, control in zip(frames_of(generated), frames_of(frame_slice), strict=True):
        found = compute(frame[None])[0]
        yield found * (next(masks) > 127) if masks else found, control
