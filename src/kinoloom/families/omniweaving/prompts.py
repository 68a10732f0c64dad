"""What the multimodal language model is shown of a video spec, and which of its hidden states the network takes."""

import math
from dataclasses import replace
from typing import Literal

from kinoloom.data.specs import ConditionInput, FrameSlice, VideoSpec
from kinoloom.families.base import TEXT, EncodeRequest
from kinoloom.families.hunyuan15.family import GLYPH_TOKENS

Deepstack = Literal["reference", "aligned", "off"]

SIDE = 560
"""The side of the square that an image is fitted into. A video's frame is fitted to the same area."""
_VISION_TOKENS = 729
_MOST_OBLONG = 100
"""An image with a greater ratio of sides is cropped all the same. Qwen refuses one that shrinks to a ratio of 200."""


def text_request(spec: VideoSpec, view: int, *, whole: bool = True) -> EncodeRequest:
    """The request to the language model, whose frame slices are the images and then any video.

    Its mode is the task that the inputs left by dropout amount to. With `whole`, the encoder is left to shrink the
    pictures, and stills are not cropped to the target.
    """
    frames, references, videos = (spec.of_kind(kind) for kind in ("frames", "reference", "aligned"))
    stills = sorted(frames or references, key=lambda condition: condition.at)
    images = tuple(_image(condition, view, whole) for condition in stills)
    caption = spec.captions[view]
    if not videos:
        mode = spec.task if frames else "multi_imgs_to_v" if references else "t2v"
        return EncodeRequest(TEXT, images, caption, {"mode": mode})
    video = videos[0].slices[view]
    options = {"mode": "tiv2v" if images else "v2v", "video_size": video.size}
    return EncodeRequest(TEXT, (*images, _video(video, whole)), caption, options)


def deepstack_rows(deepstack: Deepstack, text_tokens: int, glyph_tokens: int, *, vision: bool) -> int:
    """How many leading rows of the deeper hidden states the network adds to as many of its last tokens.

    Upstream adds them at a fixed place in a padded stream, past the room for SigLIP's and byT5's tokens. So most fall
    on padding, where they do nothing, and those need not be kept.
    """
    if deepstack == "reference":
        return max(text_tokens + glyph_tokens - GLYPH_TOKENS - (0 if vision else _VISION_TOKENS), 0)
    return text_tokens if deepstack == "aligned" else 0


def _image(condition: ConditionInput, view: int, whole: bool) -> FrameSlice:
    """A first frame is shown as the video has it, and so is any frame that is taken from a video."""
    image = condition.slices[view].pick(0)
    if not whole:
        return _shrunk(image, SIDE / max(image.size))
    own = image.stream.width, image.stream.height
    if image.stream.still and condition.name != "first_frame" and max(own) < _MOST_OBLONG * min(own):
        return replace(image, size=own, fit="crop")
    return image


def _video(frame_slice: FrameSlice, whole: bool) -> FrameSlice:
    """A few frames, spread evenly over the window that is trained."""
    length = len(frame_slice.frames)
    count = 8 if length >= 96 else 6 if length >= 72 else 4
    spread = frame_slice.pick(*(index * (length - 1) // (count - 1) for index in range(count)))
    return spread if whole else _shrunk(spread, SIDE / math.sqrt(math.prod(frame_slice.size)))


def _shrunk(frame_slice: FrameSlice, scale: float) -> FrameSlice:
    width, height = (max(round(side * min(scale, 1)), 1) for side in frame_slice.size)
    return replace(frame_slice, size=(width, height))
