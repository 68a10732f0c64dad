"""Examples as Cosmos's samples: its keys, shapes and types."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch

from kinoloom.data.corpus.source import Source
from kinoloom.data.decode import decode
from kinoloom.data.index.clip import Clip
from kinoloom.data.plan.examples import IMAGE_CONTEXT
from kinoloom.data.settings.controls import COSMOS_NAMES
from kinoloom.data.specs import WHITE, Example, FrameSlice, Pixels
from kinoloom.loaders.embeddings import stored_embedding
from kinoloom.loaders.options import CosmosSample


def video(source: Source, row: int, clip: Clip, example: Example) -> CosmosSample:
    spec, numbers = example.spec, _source_frames(example.targets[0])
    return {
        **_videos(source, example, masks=True),
        **_framing(example.targets[0]),
        **stored_embedding(source.settings, clip, example),
        "ai_caption": spec.captions[0],
        "sampled_caption_style": (example.caption and example.caption.style) or "long",
        "fps": float(spec.fps),
        "num_frames": spec.frames,
        "frame_indices": torch.tensor(numbers),
        "chunk_index": example.part,
        "frame_start": numbers[0],
        "frame_end": numbers[-1] + 1,
        "n_orig_video_frames": clip.target.frames,
    }


def image(source: Source, row: int, clip: Clip, example: Example) -> CosmosSample:
    sample = _videos(source, example, masks=True)
    return {
        "images": _normalised(sample.pop("video")[:, 0]),
        **sample,
        **_framing(example.targets[0]),
        **stored_embedding(source.settings, clip, example),
        "ai_caption": example.spec.captions[0],
        "fps": float(example.spec.fps),
        "num_frames": 1,
    }


def multiview(source: Source, row: int, clip: Clip, example: Example) -> CosmosSample:
    settings, spec = source.settings, example.spec
    cameras = [camera.name for camera in settings.selected]
    captioned = cameras.index(settings.caption_camera) if settings.caption_camera else None
    captions = list(spec.captions)
    if captioned is not None and settings.view_prefixes:  # Cosmos puts a space after a prefix, even with no caption
        captions = [text if view == captioned else f"{text} " for view, text in enumerate(captions)]
    elif captioned is not None:
        captions = [captions[captioned]]
    return {
        **_videos(source, example, masks=settings.needs_objects or settings.control.active is not None),
        "padding_mask": _framing(example.targets[0])["padding_mask"],
        "ai_caption": captions,
        "camera_keys_selection": cameras,
        "fps": torch.tensor(float(spec.fps), dtype=torch.float64),
        "view_indices": torch.tensor(spec.view_ids).repeat_interleave(spec.frames),
        "view_indices_selection": torch.tensor(spec.view_ids),
        "frame_indices": torch.tensor(_source_frames(example.targets[0])),
        "original_hw": torch.tensor(
            [(frame_slice.stream.height, frame_slice.stream.width) for frame_slice in example.targets]
        ),
        "chunk_index": torch.tensor(example.part),
        "num_video_frames_per_view": torch.tensor(spec.frames),
        "sample_n_views": torch.tensor(len(cameras)),
        "ref_cam_view_idx_sample_position": torch.tensor(-1),
        "front_cam_view_idx_sample_position": None if captioned is None else torch.tensor(captioned),
        "view_skew_seconds": torch.tensor(source.checks.alignment.skew[row]),
    }


def _videos(source: Source, example: Example, *, masks: bool) -> CosmosSample:
    """The target and its controls as [3, V·T, H, W]. Views are decoded in turn, so that only one is held twice."""
    spec, views = example.spec, len(example.targets)
    shape = (views * spec.frames, *spec.size[::-1])
    active = {condition.name: condition.slices for condition in spec.of_kind("aligned")}
    sample: CosmosSample = {}
    slices: dict[str, tuple[FrameSlice | None, ...]] = {"video": example.targets}
    for name in source.settings.controls:
        key = f"control_input_{COSMOS_NAMES.get(name, name)}"
        if name in active:
            # Cosmos's models apply the mask themselves.
            slices[key] = tuple(replace(frame_slice, mask=None) for frame_slice in active[name])
            slices[f"{key}_mask"] = tuple(frame_slice.mask for frame_slice in active[name])
        else:
            sample[key] = torch.zeros(3, *shape, dtype=torch.uint8)
        if masks:
            sample[f"{key}_mask"] = torch.full((1, *shape), name in active)

    outputs = defaultdict(partial(torch.empty, 3, *shape, dtype=torch.uint8), sample)
    for view in range(views):
        own = {key: frame_slice for key, each in slices.items() if (frame_slice := each[view])}
        for key, pixels in zip(own, decode(list(own.values())), strict=True):
            output = outputs[key][:, view * spec.frames : (view + 1) * spec.frames]
            output.copy_(_channels_first(pixels)[: len(output)])
        del pixels
    for condition in spec.of_kind("reference"):
        outputs[IMAGE_CONTEXT] = _normalised(
            torch.cat([_channels_first(each) for each in decode(condition.slices)], dim=1)
        )
    return dict(outputs)


def _framing(target: FrameSlice) -> CosmosSample:
    (picture,) = decode([target.pick(0).of(WHITE)])
    return {
        "padding_mask": torch.from_numpy(picture[..., 0] == 0).float(),
        "image_size": torch.tensor([*target.size[::-1], *target.picture[::-1]], dtype=torch.float32),
    }


def _source_frames(frame_slice: FrameSlice) -> list[int]:
    times = (frame_slice.start + frame / frame_slice.fps for frame in frame_slice.frames)
    return [min(round(time * frame_slice.stream.fps), frame_slice.stream.frames - 1) for time in times]


def _channels_first(pixels: Pixels) -> torch.Tensor:
    return torch.from_numpy(pixels).permute(3, 0, 1, 2)


def _normalised(pixels: torch.Tensor) -> torch.Tensor:
    return pixels / 127.5 - 1
