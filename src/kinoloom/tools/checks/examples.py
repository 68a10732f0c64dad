"""The few examples that the checks measure on, each also under captions that do not describe it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kinoloom.core import rng
from kinoloom.core.geometry import Geometry
from kinoloom.data.plan.draws import Draw, Draws
from kinoloom.data.specs import Example, FrameSlice
from kinoloom.tools.evaluation.examples import fixed_examples

_CLIPS, _FRAMES = 4, 17
_UNRELATED = (
    "A black and white film of a steam train crossing a bridge in heavy snow.",
    "A cartoon octopus juggling oranges on a bright pink stage.",
    "An aerial view of a volcano erupting at night, with rivers of lava.",
    "A close-up of green lines of code scrolling down a dark screen.",
)


@dataclass(frozen=True)
class Case:
    """One clip under several captions. The draws share their latents and noise, so only the caption differs."""

    whole: Example
    """The example as training sees it, before it was shortened."""
    right: Draw
    wrong: tuple[Draw, ...]
    """The draw under an unrelated caption, and under the least similar of the other clips'. Empty if uncaptioned."""


def cases_of(draws: Draws, geometry: Geometry) -> list[Case]:
    """A few clips at the recipe's size, from every source and task, shortened to save time."""
    whole = fixed_examples(draws.corpus, draws.plan.pools, _CLIPS, draws.seed)
    examples = [shortened(example, geometry.round_frames(_FRAMES)) for example in whole]
    cases = []
    for index, example in enumerate(examples):
        right, own = Draw(example, 0.0, rng.key(draws.seed, "check", index)), example.spec.captions[0]
        others = [each.spec.captions[0] for each in examples]
        captions = [_UNRELATED[index % len(_UNRELATED)], *_least_like(own, others)] if own.strip() else []
        cases.append(
            Case(whole[index], right, tuple(replace(right, example=_captioned(example, each)) for each in captions))
        )
    return cases


def shortened(example: Example, frames: int) -> Example:
    """An example cut down to its first `frames`. One that is conditioned on later frames is left whole."""
    spec = example.spec
    late = any(condition.at or len(condition.slices[0].frames) >= frames for condition in spec.of_kind("frames"))
    if spec.frames <= frames or late:
        return example

    def start(slices: Sequence[FrameSlice]) -> tuple[FrameSlice, ...]:
        return tuple(frame_slice.pick(*range(frames)) for frame_slice in slices)

    conditions = tuple(
        replace(each, slices=start(each.slices)) if each.kind == "aligned" else each for each in spec.conditions
    )
    spec = replace(spec, frames=frames, conditions=conditions)
    return replace(example, spec=spec, masks=start(example.masks)).with_targets(start(example.targets))


def _least_like(caption: str, others: Sequence[str]) -> list[str]:
    """A list of the one caption among `others` that shares the fewest words with `caption`, or none if none differs."""
    words = _words(caption)
    different = [each for each in others if _words(each) and _words(each) != words]
    return sorted(different, key=lambda each: len(words & _words(each)) / len(words | _words(each)))[:1]


def _words(caption: str) -> set[str]:
    return set(re.findall(r"\w+", caption.lower()))


def _captioned(example: Example, caption: str) -> Example:
    return replace(example, spec=replace(example.spec, captions=(caption,) * len(example.spec.captions)))
