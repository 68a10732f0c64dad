"""For each task: a caption that does not give the answer away, the inputs that do, and how to score the result."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kinoloom.core import rng
from kinoloom.core.files import write_text
from kinoloom.data.controls import edges
from kinoloom.data.specs import Pixels
from kinoloom.engine.sampling.settings import SampleRequest
from kinoloom.io.media import write_image, write_video
from kinoloom.tools.demo.shapes import COLOURS, FPS, FRAMES, SIDE, Motion, ObservedMotion

PLAIN = "a shape moving"
CAMERAS = ("left", "right")

_PARALLAX = 4


@dataclass(frozen=True)
class Case:
    """A motion, and the files that can be made of it."""

    motion: Motion
    stem: Path

    @classmethod
    def draw(cls, folder: Path, number: int) -> "Case":
        """The folder's name seeds the draw, so test cases are not among the training clips."""
        return cls(Motion.draw(rng.generator("demo", folder.name, number)), folder / f"{number:04d}")

    def video(self) -> str:
        return self._write("", self.motion.render())

    def frame(self, index: int) -> str:
        return self._write(f"-frame{index % FRAMES}", self.motion.render()[[index]])

    def opening(self) -> str:
        return self._write("-opening", self.motion.render()[:5])

    def edges(self) -> str:
        return self._write("-edges", edges(self.motion.render(), "medium"))

    def source(self) -> str:
        """The same motion in another colour."""
        other = rng.generator("demo", self.stem.name).choice([name for name in COLOURS if name != self.motion.colour])
        return self._write("-source", replace(self.motion, colour=str(other)).render())

    def reference(self) -> str:
        """A reference image: the shape at rest in the middle of the picture."""
        return self._write("-subject", replace(self.motion, middle=(SIDE / 2, SIDE / 2)).render()[[FRAMES // 2]])

    def _write(self, suffix: str, pixels: Pixels) -> str:
        path = self.stem.with_name(f"{self.stem.name}{suffix}.{'png' if len(pixels) == 1 else 'mp4'}")
        if path.exists():
            return str(path)
        if len(pixels) == 1:
            write_image(path, pixels[0])
        else:
            write_video(path, pixels, FPS)
        return str(path)


@dataclass(frozen=True)
class TaskTest:
    """The test of one task."""

    asks: str
    """What a video must show to pass, in words."""
    caption: Callable[[Motion], str]
    inputs: Callable[[Case], dict[str, Any]]
    """A case's input files, under the keys of a `SampleRequest`."""
    passes: Callable[[ObservedMotion, Motion], bool]

    def request(self, case: Case, inputs_of: Case) -> SampleRequest:
        return SampleRequest.parse({"prompt": self.caption(case.motion), **self.inputs(inputs_of)})


def _same(seen: ObservedMotion, motion: Motion) -> bool:
    return seen.colour == motion.colour and seen.follows(motion.track)


TASK_TESTS = {
    "t2v": TaskTest(
        "the prompted colour and direction",
        lambda motion: motion.caption,
        lambda case: {},
        lambda seen, motion: (seen.colour, seen.direction) == (motion.colour, motion.direction),
    ),
    "i2v": TaskTest(
        "the first frame's place and colour",
        lambda motion: PLAIN,
        lambda case: {"image": case.frame(0)},
        lambda seen, motion: seen.colour == motion.colour and seen.follows(motion.track, [0]),
    ),
    "key_frames_to_v": TaskTest(
        "the key frames' places",
        lambda motion: PLAIN,
        lambda case: {"key_frames": [case.frame(0), case.frame(-1)]},
        lambda seen, motion: seen.follows(motion.track, [0, -1]),
    ),
    "multi_imgs_to_v": TaskTest(
        "the reference's colour",
        lambda motion: f"it moves {motion.direction}",
        lambda case: {"references": [case.reference()]},
        lambda seen, motion: (seen.colour, seen.direction) == (motion.colour, motion.direction),
    ),
    "v2v": TaskTest(
        "the source's motion, in the prompted colour",
        lambda motion: f"make it {motion.colour}",
        lambda case: {"source_video": case.source()},
        _same,
    ),
    "tiv2v": TaskTest(
        "the source's motion, in the reference's colour",
        lambda motion: "paint it as in the picture",
        lambda case: {"source_video": case.source(), "references": [case.reference()]},
        _same,
    ),
    "control": TaskTest(
        "the edge video's motion, in the prompted colour",
        lambda motion: f"a {motion.colour} shape",
        lambda case: {"controls": {"edge": case.edges()}},
        _same,
    ),
    "extend": TaskTest(
        "the opening's motion, continued", lambda motion: PLAIN, lambda case: {"extend": case.opening()}, _same
    ),
}


def write_clips(folder: Path, count: int) -> None:
    """Write a folder of clips with captions."""
    for case in (Case.draw(folder, number) for number in range(count)):
        write_text(Path(case.video()).with_suffix(".txt"), case.motion.caption + "\n")


def write_manifest(path: Path, folder: Path, count: int, task: str) -> None:
    """Write a task's manifest of the clips in `folder`. Frames and edges come from the target, so rows omit them."""
    test, lines = TASK_TESTS[task], []
    for case in (Case.draw(folder, number) for number in range(count)):
        row = {"video": case.video(), "caption": test.caption(case.motion)}
        if task in ("multi_imgs_to_v", "v2v", "tiv2v"):
            row |= test.inputs(case)
        lines.append(json.dumps(row).replace(json.dumps(f"{path.parent}/")[1:-1], "") + "\n")
    write_text(path, "".join(lines))


def write_rig(folder: Path, count: int) -> None:
    """Write clips from two cameras side by side. Captions give only the direction, not the colour or position."""
    for case in (Case.draw(folder, number) for number in range(count)):
        name = case.stem.name
        for camera, view in zip(CAMERAS, from_both_cameras(case.motion), strict=True):
            if not (path := folder / "videos" / camera / f"{name}.mp4").exists():
                write_video(path, view, FPS)
        caption = json.dumps({"caption": f"it moves {case.motion.direction}"})
        write_text(folder / "captions" / CAMERAS[0] / f"{name}.json", caption)


def from_both_cameras(motion: Motion) -> list[Pixels]:
    x, y = motion.middle
    return [replace(motion, middle=(x + side * _PARALLAX / 2, y)).render() for side in (1, -1)]


def views_agree(left: ObservedMotion, right: ObservedMotion) -> bool:
    """Whether two views show one moving shape, with the cameras' parallax. A mere copy of one view fails."""
    return left.direction is not None and left.colour == right.colour and right.follows(left.track - (_PARALLAX, 0))
