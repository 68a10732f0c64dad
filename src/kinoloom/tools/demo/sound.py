"""The demo with sound: each colour hums its own pitch, and a flash comes with a click."""

from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import numpy as np

from kinoloom.core import rng
from kinoloom.core.files import write_text
from kinoloom.data.specs import Pixels
from kinoloom.io.media import Samples, write_video
from kinoloom.tools.demo.shapes import BACKGROUND, COLOURS, DIRECTIONS, FPS, FRAMES, Motion, ObservedMotion

RATE = 16_000
PITCHES = {"red": 330.0, "green": 494.0, "blue": 740.0, "yellow": 1109.0}
"""In hertz, a fifth apart."""
FLASH_STARTS = (1, 3, 5, 7)
"""A flash lasts two frames, as nano's codec blurs a single one."""

_FLASH = 220
_HUM, _CLICK, _CLICK_SECONDS = 0.2, 0.7, 0.015
_ABOVE_HUM = 2000
"""The frequency in hertz above which there is only the click."""


@dataclass(frozen=True)
class Event:
    """One clip: a motion, and the frame at which the background flashes. No caption says which that is."""

    motion: Motion
    flash: int

    @classmethod
    def draw(cls, total: int, *, unseen: bool) -> "list[Event]":
        """Clips to train on, or `unseen` ones, whose captions are none of theirs."""
        generators = (rng.generator("demo", "sound", int(unseen), number) for number in count())
        events = (cls(Motion.draw(each), int(each.choice(FLASH_STARTS))) for each in generators)
        return list(islice((event for event in events if _is_unseen(event.motion) == unseen), total))

    def render(self) -> Pixels:
        pixels, lit = self.motion.render(), slice(self.flash, self.flash + 2)
        pixels[lit] = self.motion.render(_FLASH)[lit]
        return pixels

    def sound(self) -> Samples:
        """The clip's sound at `RATE`, [1, samples]."""
        seconds = np.arange(RATE * FRAMES // FPS) / RATE
        since = seconds - self.flash / FPS
        noise = rng.generator("demo", "click").uniform(-1, 1, len(seconds))
        click = _CLICK * noise * np.exp(-np.abs(since) / _CLICK_SECONDS) * (since >= 0)
        return (_HUM * np.sin(2 * np.pi * PITCHES[self.motion.colour] * seconds) + click)[None].astype(np.float32)


def _is_unseen(motion: Motion) -> bool:
    """Training never shows a colour going in one direction, which is another for each."""
    return list(COLOURS).index(motion.colour) == list(DIRECTIONS).index(motion.direction)


@dataclass(frozen=True)
class ObservedEvent:
    """What a video shows and sounds like, measured from its pixels and samples."""

    motion: ObservedMotion
    flash_seconds: float | None
    pitch: float
    """The mean frequency round the spectrum's peak, in hertz."""
    click_seconds: float | None

    @classmethod
    def of(cls, pixels: Pixels, wave: Samples) -> "ObservedEvent":
        light = np.median(pixels, axis=(1, 2, 3))
        pairs = (light[:-1] + light[1:]) / 2
        flash = int(pairs.argmax())
        flashes = pairs[flash] - np.median(light) > (_FLASH - BACKGROUND) / 2
        # The codec spills some of the flash into the frames beside it, where it would be taken for the shape.
        unlit = (pixels - light[:, None, None, None] + BACKGROUND).clip(0, 255).astype(np.uint8)
        spectrum, hertz = np.fft.rfft(wave[0]), np.fft.rfftfreq(wave.shape[1], 1 / RATE)
        high = np.fft.irfft(spectrum * (hertz > _ABOVE_HUM), wave.shape[1])
        loudness = np.sqrt(np.convolve(high**2, np.full(RATE // 200, 200 / RATE), "same"))
        clicks = loudness.max() > max(5 * np.median(loudness), _CLICK / 20)
        power = np.abs(spectrum) ** 2
        near = np.abs(hertz - hertz[power.argmax()]) <= hertz[power.argmax()] / 5
        return cls(
            ObservedMotion.of(np.delete(unlit, [flash, flash + 1], axis=0)),
            flash / FPS if flashes else None,
            float(np.average(hertz[near], weights=power[near] + 1e-20)),
            int(loudness.argmax()) / RATE if clicks else None,
        )

    @property
    def in_tune(self) -> bool:
        """Whether the pitch is within a semitone of that of the colour that is seen."""
        return 2 ** (-1 / 12) <= self.pitch / PITCHES[self.motion.colour] <= 2 ** (1 / 12)

    @property
    def in_time(self) -> bool:
        """Whether there is a flash, and the loudest click is within half a frame of its start."""
        flash, click = self.flash_seconds, self.click_seconds
        return flash is not None and click is not None and abs(click - flash) < 0.5 / FPS


SOUND_TESTS = {
    "colour": "the prompted colour",
    "direction": "the prompted direction, which training never shows in that colour",
    "pitch": "the pitch of their colour",
    "timing": "a click at their flash",
    "v2a": "the pitch and the click for a given video",
    "a2v": "the flash for a given sound",
}
"""What a video must have to pass each test."""


def write_event(path: Path, shown: Event, heard: Event) -> None:
    write_video(path, shown.render(), FPS, audio=heard.sound(), audio_rate=RATE)


def write_events(folder: Path, total: int, *, shuffled: bool) -> None:
    """Write a folder of clips with captions. When `shuffled`, each has the next one's sound."""
    events = Event.draw(total, unseen=False)
    for number, event in enumerate(events):
        if not (path := folder / f"{number:04d}.mp4").exists():
            write_event(path, event, events[(number + shuffled) % total])
        write_text(path.with_suffix(".txt"), event.motion.caption + "\n")
