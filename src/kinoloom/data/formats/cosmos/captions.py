"""Captions from the JSON that Cosmos keeps beside a sample."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kinoloom.core.errors import UnusableError
from kinoloom.data.index.captions import tidy
from kinoloom.data.index.clip import Caption
from kinoloom.io.documents import read_json

_WINDOWS = {
    "t2w_qwen2p5_7b": ("t2w_windows", "qwen2p5_7b_caption"),
    "i2w_qwen2p5_7b_later_frames": ("i2w_windows_later_frames", "qwen2p5_7b_caption"),
    "vila_caption": ("windows", "vila_caption"),
}
_WEIGHTS = {"long": 7.0, "medium": 2.0, "short": 1.0, "user": 90.0}


def style_suffix(style: str) -> str:
    """The ending of a caption's key for its style. `long` has none."""
    return "" if style == "long" else f"_{style}"


def parse(data: Path | bytes, item: str) -> Any:
    return read_json(data, item, "unreadable captions")


def of_whole_clip(document: Any) -> tuple[Caption, ...]:
    """The caption of a whole clip, under any of its usual keys."""
    texts = [document.get(key) for key in ("caption", "text", "prompt")] if isinstance(document, dict) else [document]
    return tuple(Caption(tidy(text)) for text in texts if isinstance(text, str) and tidy(text))[:1]


def has_windows(document: Any) -> bool:
    """Whether a JSON document lists caption windows, in any caption type."""
    return isinstance(document, dict) and any(listed in document for listed, _ in _WINDOWS.values())


def of_video(metas: Any, caption_type: str, item: str) -> tuple[Caption, ...]:
    """A video's captions: one for each style of each caption window."""
    if not isinstance(metas, dict):
        raise UnusableError("unreadable captions", f"The metas of {item} are not a JSON object; write them again.")
    return tuple(caption for window in _windows(metas, caption_type, item) for caption in window)


def of_rig(metas: Mapping[str, Any], caption_type: str, item: str) -> tuple[Caption, ...]:
    """Each view's captions. Windows are matched by their place in the list, and take the first view's frames."""
    views = {view: of_video(each, caption_type, f"{view} of {item}") for view, each in metas.items()}
    spans = {
        view: list(dict.fromkeys((each.start_frame, each.end_frame) for each in own)) for view, own in views.items()
    }
    shared = next(iter(spans.values()))[: min(map(len, spans.values()))]
    return tuple(
        Caption(caption.text, caption.weight, caption.style, view, *shared[place])
        for view, own in views.items()
        for caption in own
        if (place := spans[view].index((caption.start_frame, caption.end_frame))) < len(shared)
    )


def of_image(document: Any, caption_type: str, item: str) -> tuple[Caption, ...]:
    """An image's captions. The style of an `ai_v3p1` caption is the captioner that wrote it."""
    texts = document.get("captions", document.get("caption")) if isinstance(document, dict) else None
    if not isinstance(texts, dict):
        raise UnusableError("unreadable captions", f"The captions of {item} hold no `captions` table; add one.")
    if caption_type == "ai_v3p1":
        captioner = "kosmos_2" if document.get("had_parse_issue") else "vfc"
        keys = {captioner: captioner}
    else:
        keys = {style: f"qwen2p5_7b_{style}" for style in ("short", "medium", "long")}
    found = tuple(Caption(_text(texts[key], key, item), style=style) for style, key in keys.items() if key in texts)
    if not found:
        raise UnusableError("no caption", f"{item} has no {caption_type} caption; choose another caption_type.")
    return found


def _windows(metas: Mapping[str, Any], caption_type: str, item: str) -> Iterator[list[Caption]]:
    listed, key = _WINDOWS.get(caption_type, (caption_type, ""))
    if not isinstance(windows := metas.get(listed), list) or not windows:
        raise UnusableError("no caption windows", f"{item} lists no {listed}; choose another caption_type.")
    seen = set()
    for number, window in enumerate(windows):
        where = f"Window {number} of {item}"
        span = (window.get("start_frame"), window.get("end_frame")) if isinstance(window, dict) else (None, None)
        start, end = span
        if type(start) is not int or type(end) is not int or not 0 <= start < end < 2**31 or span in seen:
            raise UnusableError(
                "bad caption window",
                f"{where} runs from {start!r} to {end!r}; give each window its own start_frame and a later end_frame.",
            )
        seen.add(span)
        captions = [
            Caption(_text(window[name], name, item), weight, style, "", start, end)
            for style, weight in _WEIGHTS.items()
            if (name := key + style_suffix(style)) in window
        ]
        if not captions:
            raise UnusableError("no caption", f"{where} has no {key}; write one, or choose another caption_type.")
        yield captions


def _text(value: Any, key: str, item: str) -> str:
    if not isinstance(value, str) or not tidy(value):
        raise UnusableError("empty caption", f"The {key} of {item} is empty or not text; write it, or remove the key.")
    return tidy(value)
