"""How Wan's own program samples each of its models."""

from typing import Any

NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，JPEG压缩残留，"  # noqa: RUF001
    "丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，手指融合，"  # noqa: RUF001
    "静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"  # noqa: RUF001
)
"""The value of `sample_neg_prompt` in Wan-Video/Wan2.1 (Apache 2.0), which all its models use."""


def owner_defaults(task: str, *, experts: bool, at_720p: bool) -> dict[str, Any]:
    """The `[sampling]` table for a model whose first task is `task`."""
    values: dict[str, Any] = {"steps": 50, "guidance": 5.0, "shift": 5.0, "negative_prompt": NEGATIVE_PROMPT}
    match task, experts:
        case "t2v", True:
            values |= {"steps": 40, "guidance": (3.0, 4.0), "shift": 12.0}
        case "i2v", True:
            values |= {"steps": 40, "guidance": 3.5}
        case "i2v", False:
            values |= {"steps": 40, "shift": 5.0 if at_720p else 3.0}
        case "key_frames_to_v", _:
            values |= {"shift": 16.0}
    return values
