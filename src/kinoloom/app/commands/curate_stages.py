"""From `curate`'s flags to the stages that need a model. A flag that would have no effect is refused."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from kinoloom.core.errors import InputError
from kinoloom.data.index.captions import PLACEHOLDER
from kinoloom.tools.curation.captioning.questions import Length
from kinoloom.tools.curation.captioning.stage import CONCURRENCY, FRAMES, Captioning
from kinoloom.tools.curation.controls.stages import DEPTH_MODEL, DETECTOR, TRACKER, DepthMaps, ObjectMasks
from kinoloom.tools.curation.model_scores import CaptionAgreement, OverlaidText
from kinoloom.tools.curation.stage import Stage


def caption_stages(
    captioner: str,
    served_model: str | None,
    concurrency: int | None,
    instruction: str | None,
    trigger: str | None,
    length: Sequence[Length],
    frames: int | None,
) -> list[Stage]:
    served = captioner.lower().startswith(("http://", "https://"))
    if not served:
        _refuse("a server's URL as --captioner", served_model=served_model, concurrency=concurrency)
    if captioner.lower() == "none":
        _refuse("a captioner", instruction=instruction, trigger=trigger, length=length, caption_frames=frames)
        return []
    for flag, number in {"--concurrency": concurrency, "--caption-frames": frames}.items():
        if number is not None and number < 1:
            raise InputError(f"{flag} is {number}; give 1 or more.")
    lengths = _distinct(length) or ("medium",)
    if unknown := {*lengths} - {*get_args(Length)}:
        raise InputError(f"--length is {unknown.pop()!r}; give {', '.join(get_args(Length))}.")
    if instruction and PLACEHOLDER in instruction and not trigger:
        raise InputError(f"--instruction has {PLACEHOLDER} in it; give the word with --trigger.")
    server = None
    if served:
        from kinoloom.tools.curation.captioning.server import ServerCaptioner

        server = ServerCaptioner(captioner, served_model)
    return [
        Captioning(
            server.name if server else captioner,
            server,
            concurrency or CONCURRENCY,
            lengths,  # type: ignore[arg-type]
            (instruction or "").strip(),
            (trigger or "").strip(),
            frames or FRAMES,
        )
    ]


def score_stages(overlaid_text: bool, siglip: str | Path | None) -> list[Stage]:
    return [*([OverlaidText()] if overlaid_text else []), *([CaptionAgreement(str(siglip))] if siglip else [])]


def control_stages(
    out: Path, depth: bool, depth_model: str | None, mask: Sequence[str], detector: str | None, tracker: str | None
) -> list[Stage]:
    stages: list[Stage] = []
    if depth:
        stages.append(DepthMaps(out, str(depth_model or DEPTH_MODEL)))
    else:
        _refuse("--depth", depth_model=depth_model)
    if phrases := _distinct(mask):
        if not all(phrases):
            raise InputError('--mask is empty; name what to track, such as "a dog".')
        stages.append(ObjectMasks(out, phrases, str(detector or DETECTOR), str(tracker or TRACKER)))
    else:
        _refuse("--mask", detector=detector, tracker=tracker)
    return stages


def _distinct(texts: Sequence[str]) -> tuple[str, ...]:
    """The values of a flag that may be repeated. From Python, one may be given bare."""
    return tuple(dict.fromkeys(map(str.strip, [texts] if isinstance(texts, str) else texts)))


def _refuse(needed: str, **flags: object) -> None:
    for name, value in flags.items():
        if value not in (None, (), []):
            raise InputError(f"--{name.replace('_', '-')} has no effect without {needed}; give that, or leave it out.")
