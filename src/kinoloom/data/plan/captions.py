"""Which of a clip's captions an example gets."""

from collections.abc import Sequence

from kinoloom.data.choices import Choices
from kinoloom.data.index.captions import with_trigger
from kinoloom.data.index.clip import TARGET, Caption, Clip
from kinoloom.data.settings import DataSettings
from kinoloom.data.windows.mode import Placement


def draw_prompts(
    clip: Clip, settings: DataSettings, placed: Placement, choices: Choices
) -> tuple[Caption, tuple[str, ...]]:
    """The caption that was drawn, and each view's prompt. The other views follow its style where they have it."""
    described = _describing(clip, placed)
    views = [stream.view for stream in clip.having(TARGET)]
    options = {
        view: [each for each in described if each.view == view]
        or [each for each in described if not each.view]
        or [Caption(settings.default_caption)]
        for view in views
    }
    lead = options[settings.caption_camera or views[0]]
    drawn = choices.pick("caption", lead, _weights(lead, settings.caption_styles))
    turn = [each for each in lead if each.style == drawn.style].index(drawn)

    prefixes = {camera.name: settings.prefix(camera) for camera in settings.selected}
    prompts = []
    for view, own in options.items():
        weights = _weights(own, settings.caption_styles)
        alike = [each for each in own if each.style == drawn.style] or [own[weights.index(max(weights))]]
        text = with_trigger(alike[turn % len(alike)].text, settings)
        parts = (prefixes.get(view), text if settings.caption_camera in (None, view) else "")
        prompts.append(" ".join(filter(None, parts)))
    return drawn, tuple(prompts)


def _weights(captions: Sequence[Caption], styles: dict[str, float] | None) -> list[float]:
    """Each caption's weight: its style's in the recipe, or its own where the clip has none of those styles."""
    asked = [(styles or {}).get(each.style, 0.0) for each in captions]
    return asked if any(asked) else [each.weight for each in captions]


def _describing(clip: Clip, placed: Placement) -> list[Caption]:
    """The captions of the whole clip, and those of the caption window that holds most of the placement."""
    captions = [each for each in clip.captions if each.text]
    first, stop = ((placed.start + k / placed.fps) * clip.target.fps for k in (placed.frames.start, placed.frames.stop))

    def overlap(window: tuple[int, int]) -> float:
        return min(float(stop), window[1]) - max(float(first), window[0])

    best = placed.span.described or max((each.window for each in captions if each.window), key=overlap, default=None)
    return [each for each in captions if each.window in (None, best)]
