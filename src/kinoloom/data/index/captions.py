"""The text of captions: reading it from a file, tidying it, and adding a trigger."""

import re
from pathlib import Path

from kinoloom.data.index.clip import Caption
from kinoloom.io.text import legible, read_text

MAX_CAPTION_BYTES = 2**16  # about ten thousand words, far more than any text encoder reads


def read_caption(source: str | Path | bytes, name: str = "") -> tuple[Caption, ...]:
    """The caption in a text file, or none if it is blank."""
    text = tidy(read_text(source, name, most_bytes=MAX_CAPTION_BYTES))
    return (Caption(text),) if text else ()


def tidy(caption: str) -> str:
    """A caption without invisible differences, such as trailing or non-breaking spaces, which change its tokens."""
    lines = legible(caption).replace("\0", "").replace("\xa0", " ").split("\n")
    return "\n".join(line.rstrip() for line in lines).strip()


def with_trigger(text: str, trigger: str) -> str:
    """A caption with the trigger word put first, unless it already has it as a whole word and in the same case."""
    if not trigger or re.search(rf"(?<![A-Za-z0-9]){re.escape(trigger)}(?![A-Za-z0-9])", text):
        return text
    return f"{trigger}, {text}" if text else trigger
