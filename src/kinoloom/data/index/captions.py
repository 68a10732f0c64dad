"""The text of captions: reading it from a file, tidying it, and adding a trigger."""

import re
from pathlib import Path
from typing import Any

from kinoloom.data.index.clip import Caption
from kinoloom.data.settings import DataSettings
from kinoloom.io.documents import read_json
from kinoloom.io.text import legible, read_text

MAX_CAPTION_BYTES = 2**16  # about ten thousand words, far more than any text encoder reads
SURELY_READ_BYTES = 400
"""So much of a prompt reaches every model: it is about 100 tokens, and the shortest limit is 256."""
SIDECARS = (".txt", ".caption", ".json")
"""The endings of the files beside a clip that may caption it, in the order in which they are tried."""
PLACEHOLDER = "[trigger]"

_KEYS = ("caption", "text", "prompt", "captions")
_STYLES = {"long", "medium", "short"}


def read_caption(source: str | Path | bytes, name: str = "") -> tuple[Caption, ...]:
    """The caption in a text file, or none if it is blank."""
    text = tidy(read_text(source, name, most_bytes=MAX_CAPTION_BYTES))
    return (Caption(text),) if text else ()


def read_sidecar(path: str) -> tuple[Caption, ...]:
    """The captions in a file with one of the endings in `SIDECARS`."""
    return json_captions(read_json(path, path)) if path.lower().endswith(".json") else read_caption(path)


def json_captions(document: Any, *, any_style: bool = False) -> tuple[Caption, ...]:
    """The captions in a clip's JSON: a text or a list of texts, bare or under a usual key, or else Cosmos Predict's.

    That is `{captioner: {style: text}}`, of which the first captioner's first style is drawn, unless `caption_styles`
    asks for others. Any metadata may have this shape, so without `any_style` it must hold one of the usual styles.
    """
    for value in map(document.get, _KEYS) if isinstance(document, dict) else [document]:
        texts: list[Any] = value if isinstance(value, list) else [value]
        if all(isinstance(each, str) for each in texts) and any(map(tidy, texts)):
            return tuple(Caption(text) for text in map(tidy, texts) if text)
    styles = next(iter(document.values()), None) if isinstance(document, dict) else None
    if not isinstance(styles, dict) or not (any_style or _STYLES & styles.keys()):
        return ()
    written = [(style, tidy(text)) for style, text in styles.items() if isinstance(text, str) and tidy(text)]
    return tuple(Caption(text, float(place == 0), legible(style)) for place, (style, text) in enumerate(written))


def tidy(caption: str) -> str:
    """A caption without invisible differences, such as trailing or non-breaking spaces, which change its tokens."""
    lines = legible(caption).replace("\0", "").replace("\xa0", " ").split("\n")
    return "\n".join(line.rstrip() for line in lines).strip()


def with_trigger(text: str, settings: DataSettings) -> str:
    """A caption with the trigger for `[trigger]`, and with it put first unless it has it where the model surely reads.

    It counts only as a whole word, in the same case. A regularisation source has none, and loses `[trigger]` too.
    """
    trigger = settings.trigger
    if settings.regularisation:
        return without_trigger(text, PLACEHOLDER)
    if not trigger:
        return text
    if settings.edition > 1:
        text = text.replace(PLACEHOLDER, trigger)
    found = re.search(_whole_word(trigger), text)
    if found and (settings.edition == 1 or len(legible(text[: found.end()]).encode()) <= SURELY_READ_BYTES):
        return text
    return f"{trigger}, {text}" if text else trigger


def without_trigger(prompt: str, trigger: str, class_word: str = "") -> str:
    """A prompt with `class_word` in each place of the trigger. Without one, "ohwx, a dog" gives "a dog"."""
    word = _whole_word(trigger)
    if class_word:
        return re.sub(word, lambda _: class_word, prompt)
    return re.sub(rf"(?:^|(?<=, )){word}[,.] *|{word} +|,? *{word}", "", prompt).strip()


def _whole_word(word: str) -> str:
    return rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])"
