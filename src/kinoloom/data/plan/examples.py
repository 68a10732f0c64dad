"""From a window of a clip to an example: its frame slices, its caption, and the inputs of its task."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from kinoloom.core.tasks import TASKS, Aligned
from kinoloom.data.choices import Chance, Choices, every_outcome
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.clip import CONTROL, MASK, TARGET, Clip
from kinoloom.data.plan.captions import draw_prompts
from kinoloom.data.plan.conditions import across_views, conditions_of
from kinoloom.data.plan.controls import draw_controls
from kinoloom.data.specs import WHITE, ConditionInput, Example, FrameSlice, SoundSlice, VideoSpec
from kinoloom.data.windows.numbering import Window
from kinoloom.data.windows.placement import context_time, place
from kinoloom.io.media.timeline import END_ROUNDING

IMAGE_CONTEXT = "image_context"


def draw_example(source: Source, window: Window, task: str, chance: Chance, *, augment: bool = False) -> Example:
    """One example of a window, whose random choices come from `chance`. Only training should `augment` it."""
    return _example(source, source.index[window.row], window, task, augment, Choices(chance))


def every_example(source: Source, window: Window, task: str) -> Iterator[Example]:
    """Every example that `draw_example` can give, to fill the cache. One stands for all that never repeat."""
    return every_outcome(partial(_example, source, source.index[window.row], window, task, True))


def _example(source: Source, clip: Clip, window: Window, task: str, augment: bool, choices: Choices) -> Example:
    settings, spans = source.settings, source.checks.spans
    placed = place(source.checks.mode, spans, clip, window, int(source.shortest(task)[window.row]), choices)
    caption, prompts = draw_prompts(clip, settings, placed, choices)
    views = [clip.seen_from(stream.view) for stream in clip.having(TARGET)]
    flip = augment and settings.flip and choices.pick("flip", [False, True])
    end = clip.end if settings.edition > 1 and clip.end and clip.end + END_ROUNDING < clip.target.duration else None
    targets = tuple(
        FrameSlice(
            view.target,
            window.size,
            placed.frames,
            placed.fps,
            placed.start,
            settings.fit,
            flip=flip,
            resampling=settings.resampling,
            region=clip.region,
            end=end,
        )
        for view in views
    )

    keys = settings.key_frame_indices, settings.context_frames, settings.edition
    conditions = across_views(
        [
            list(conditions_of(view, task, target, source.geometry, *keys))
            for view, target in zip(views, targets, strict=True)
        ]
    )
    if Aligned(CONTROL) in TASKS[task].conditions:
        conditions = draw_controls(settings, conditions, views, targets, choices)
        if settings.control.image_context:
            time = context_time(spans, clip, window.row, placed, choices)
            slices = tuple(replace(target, frames=range(1), start=time) for target in targets)
            conditions.append(ConditionInput("reference", IMAGE_CONTEXT, slices))

    view_ids = tuple(camera.id for camera in settings.selected) or (0,)
    spec = VideoSpec(
        task, window.size, len(placed.frames), placed.fps, prompts, tuple(conditions), view_ids, audio=settings.audio
    )
    padded = any(target.picture != target.size for target in targets)
    if padded and settings.learn_padding:
        spec = replace(spec, pictures=tuple(target.picture for target in targets))
    masked = clip.having(MASK) or (padded and not settings.learn_padding)
    masks = tuple(target.of((*view.having(MASK), WHITE)[0]) for view, target in zip(views, targets, strict=True))
    sound = SoundSlice.of_clip(clip, targets[0]) if settings.audio else None
    example = Example(
        clip.id, spec, targets, masks if masked else (), choices.repeatable, caption, placed.span.number, sound
    )
    return example.with_targets(targets) if TASKS[task].given else example
