"""Depth as a grey picture, in which near is white."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers import AutoModelForDepthEstimation
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from kinoloom.data.specs import Pixels
from kinoloom.tools.curation.pretrained import load_pretrained, loading_as

_ROLE = "a depth model"
_PERCENTILES = 1, 99


class Depth:
    """A model that estimates the depth of single frames."""

    def __init__(self, location: str) -> None:
        self._model = load_pretrained(AutoModelForDepthEstimation, location, _ROLE)
        with loading_as(_ROLE, location):
            self._processor = AutoImageProcessor.from_pretrained(location, backend="pil", trust_remote_code=False)
        config = self._model.config
        relative = getattr(config, "depth_estimation_type", "relative") == "relative"
        self._gives_distance = not (config.model_type in ("depth_anything", "dpt") and relative)

    def __call__(self, frames: Iterable[Pixels], sample: Pixels) -> Iterator[Pixels]:
        """Each frame's depth, uint8 [H, W, 3].

        One range, taken from a `sample` of the clip, serves all its frames. With a range for each, the background would
        darken whenever something came near.
        """
        far, near = np.percentile([self._nearness(frame) for frame in sample], _PERCENTILES)
        for frame in frames:
            grey = np.clip((self._nearness(frame) - far) / ((near - far) or 1), 0, 1)
            yield np.repeat((255 * grey).round().astype(np.uint8)[..., None], 3, axis=2)

    @torch.no_grad()
    def _nearness(self, frame: Pixels) -> NDArray[np.float32]:
        """Inverse depth, [H, W], at whatever scale the model has."""
        inputs = self._processor(images=Image.fromarray(frame), return_tensors="pt").to(self._model.device)
        depth = torch.nn.functional.interpolate(
            self._model(**inputs).predicted_depth[None], frame.shape[:2], mode="bilinear"
        )[0, 0]
        return (1 / depth.clamp(min=1e-3) if self._gives_distance else depth).cpu().numpy()
