"""The optional scores, which need a model: overlaid text, and the agreement of picture and caption."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import cv2
import numpy as np

from kinoloom.core.errors import InputError
from kinoloom.data.specs import Pixels
from kinoloom.tools.curation.frames import sample_frames
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.stage import Stage, each_row

_FRAMES = 4
_TEXT_SIDE = 960
_AGREEMENT_SIDE = 512


class OverlaidText(Stage):
    """The share of the picture under text that stays in place, as subtitles, logos and titles do."""

    name = "text"
    label = "Finding text"

    def __init__(self) -> None:
        try:
            import onnxruntime  # noqa: F401 (RapidOCR leaves the choice of runtime to its user)
            from rapidocr import RapidOCR
        except ImportError as error:
            raise InputError(f'--overlaid-text needs {error.name}; run `pip install "kinoloom[curate]"`.') from None
        self._reader_type = RapidOCR

    def identity(self, row: Row) -> Any:
        return _FRAMES, _TEXT_SIDE

    def compute(self, rows: Sequence[Row]) -> Iterator[tuple[Row, Any]]:
        # Text is read as well as found, as the finder alone takes fences and windows for it.
        read = self._reader_type(params={"Global.log_level": "error", "Global.use_cls": False, "Det.limit_type": "max"})

        def under_text(frame: Pixels) -> Any:
            found: Any = read(np.ascontiguousarray(frame[..., ::-1]))
            covered = np.zeros(frame.shape[:2], np.uint8)
            if found.boxes is not None:
                for box in found.boxes:
                    cv2.fillConvexPoly(covered, box.round().astype(np.int32), 1)
            return covered

        def share(row: Row) -> float:
            covered = [under_text(frame) for frame in sample_frames(row, _FRAMES, _TEXT_SIDE)]
            return float(np.mean([one & other for one, other in pairwise(covered)] or covered))

        return each_row(share, rows)

    def apply(self, row: Row, result: Any) -> Row:
        return row.scored(text=result)


@dataclass(frozen=True)
class CaptionAgreement(Stage):
    """SigLIP's cosine between a row's frames and its captions, as in `eval`."""

    name = "agreement"
    label = "Scoring captions"

    model: str

    def wants(self, row: Row) -> bool:
        return bool(row.captions)

    def identity(self, row: Row) -> Any:
        return self.model, [caption.text for caption in row.captions]

    def compute(self, rows: Sequence[Row]) -> Iterator[tuple[Row, Any]]:
        from kinoloom.engine.parallel.world import default_device
        from kinoloom.tools.evaluation.agreement import Agreement

        agreement = Agreement(self.model, default_device())

        def mean(row: Row) -> float:
            frames = list(sample_frames(row, _FRAMES, _AGREEMENT_SIDE))
            return float(np.mean([agreement(frames, caption.text) for caption in row.captions]))

        return each_row(mean, rows)

    def apply(self, row: Row, result: Any) -> Row:
        return row.scored(agreement=result)
