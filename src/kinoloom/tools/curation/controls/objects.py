"""Objects that a phrase names: found in one frame by a zero-shot detector, and followed through the rest by SAM 2."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers import (
    AutoModelForZeroShotObjectDetection,
    AutoProcessor,
    Sam2VideoInferenceSession,
    Sam2VideoModel,
)
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from kinoloom.data.specs import Pixels
from kinoloom.tools.curation.pretrained import load_pretrained, loading_as

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of the picture's sides."""
Labels = NDArray[np.uint8]
"""For each pixel, [H, W], the number of its object from 1, or 0 for none."""

_MOST_OBJECTS = 8
_DETECTOR = "a zero-shot object detector"
_LEAST_SCORE = 0.1
_LEAST_SHARE_OF_BEST = 0.5
_SAME_OBJECT = 0.7
"""The share of the smaller of two boxes that the other must cover for them to be one object."""
_CORNER_LABELS = 2, 3
"""How SAM 2 is told that two points are a box's corners."""


class Detector:
    def __init__(self, location: str) -> None:
        self._model = load_pretrained(AutoModelForZeroShotObjectDetection, location, _DETECTOR)
        with loading_as(_DETECTOR, location):
            self._processor = AutoProcessor.from_pretrained(location, trust_remote_code=False)

    @torch.no_grad()
    def __call__(self, frame: Pixels, phrases: Sequence[str]) -> list[Box]:
        """The objects that any phrase names, the surest first."""
        inputs = self._processor(
            images=Image.fromarray(frame), text=[list(phrases)], truncation=True, return_tensors="pt"
        ).to(self._model.device)
        height, width, _ = frame.shape
        (found,) = self._processor.post_process_grounded_object_detection(
            self._model(**inputs), threshold=_LEAST_SCORE, target_sizes=[(height, width)]
        )
        boxes = (found["boxes"].cpu() / torch.tensor([width, height] * 2)).clamp(0, 1)
        return distinct(zip(found["scores"].tolist(), map(tuple, boxes.tolist()), strict=True))


def distinct(scored: Iterable[tuple[float, Any]]) -> list[Box]:
    """The surest box of each object, without those far less sure than the best. A detector gives several for each."""
    kept: list[tuple[float, Box]] = []
    for score, box in sorted(scored, reverse=True):
        if kept and score < _LEAST_SHARE_OF_BEST * kept[0][0]:
            break
        if all(_covered(box, other) < _SAME_OBJECT for _, other in kept):
            kept.append((score, box))
    return [box for _, box in kept[:_MOST_OBJECTS]]


def _covered(one: Box, other: Box) -> float:
    def area(left: float, top: float, right: float, bottom: float) -> float:
        return max(right - left, 0) * max(bottom - top, 0)

    shared = area(*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:]))
    return shared / (min(area(*one), area(*other)) or 1)


class Tracker:
    """SAM 2, fed one frame at a time. Its own processor is not used, as that needs torchvision."""

    def __init__(self, location: str) -> None:
        self._model = load_pretrained(Sam2VideoModel, location, "a SAM 2 model")

    def __call__(self, frames: Iterable[Pixels], boxes: Sequence[Box]) -> Iterator[Labels]:
        """The labels of each frame, for the objects that `boxes` hold in the first. Memory does not grow with time."""
        config, device = self._model.config, self._model.device
        session = Sam2VideoInferenceSession(
            inference_device=device, inference_state_device=device, video_storage_device=device, dtype=torch.float32
        )
        for number, box in enumerate(boxes):
            corners = torch.tensor(box).reshape(1, 1, 2, 2) * config.image_size
            points = {"point_coords": corners, "point_labels": torch.tensor([[_CORNER_LABELS]], dtype=torch.int32)}
            session.add_point_inputs(session.obj_id_to_idx(number), 0, points)
        session.obj_with_new_inputs = list(range(len(boxes)))
        remembered = max(config.num_maskmem, config.max_object_pointers_in_encoder)
        for time, frame in enumerate(frames):
            logits = self._model(session, frame_idx=time, frame=self._normalised(frame)).pred_masks
            session.processed_frames[time] = None  # the model counts these, and never reads one again
            for outputs in session.output_dict_per_obj.values():
                outputs["non_cond_frame_outputs"].pop(time - remembered, None)
            surest, which = torch.nn.functional.interpolate(logits, frame.shape[:2], mode="bilinear")[:, 0].max(0)
            yield torch.where(surest > 0, which + 1, 0).to(torch.uint8).cpu().numpy()

    def _normalised(self, frame: Pixels) -> torch.Tensor:
        side = self._model.config.image_size
        square = np.asarray(Image.fromarray(frame).resize((side, side), Image.Resampling.BILINEAR)) / 255
        return torch.from_numpy((square - IMAGENET_DEFAULT_MEAN) / IMAGENET_DEFAULT_STD).permute(2, 0, 1)
