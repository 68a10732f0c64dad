"""Bounds on what one file may cost. They lie above real use, so that a broken file cannot stall a scan."""

import time
from fractions import Fraction

from kinoloom.core.errors import UnusableError

MAX_PIXELS = 2**27  # 134 megapixels in a frame: above 16K video and a phone's 108-megapixel mode
MAX_IMAGE_BYTES = 2**30
MAX_HOURS = 24
MAX_SAMPLE_RATE = 768_000
MAX_CHANNELS = 64
MAX_CPU_SECONDS = 120


def check_pixels(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise too_many_pixels(name)


def too_many_pixels(name: str) -> UnusableError:
    return UnusableError("too large", f"{name} has more than {MAX_PIXELS:,} pixels in a frame; scale it down.")


def check_duration(name: str, seconds: Fraction) -> None:
    if seconds > MAX_HOURS * 3600:
        raise UnusableError(
            "too long", f"{name} lasts {float(seconds) / 3600:,.0f} hours, over the limit of {MAX_HOURS}; split it."
        )


class Budget:
    """The time allowed to list a file's frames, or to reach the next wanted one.

    It counts this thread's CPU time, so a busy machine or a slow network never gets an intact file refused.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.renew()

    def renew(self) -> None:
        self._end = time.thread_time() + MAX_CPU_SECONDS

    def check(self) -> None:
        if time.thread_time() > self._end:
            raise UnusableError(
                "too slow",
                f"{self._name} gave no frame in {MAX_CPU_SECONDS} s of work; re-encode it as MP4, or split it.",
            )
