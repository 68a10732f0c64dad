import sys

import cv2
import numpy as np
import pytest

from kinoloom import InputError
from kinoloom.data.index.clip import Caption
from kinoloom.io.media import write_video
from kinoloom.tools.curation.model_scores import CaptionAgreement, OverlaidText
from kinoloom.tools.evaluation import agreement
from tests.tools.curation.servers import colour_of
from tests.tools.curation.stages import after, row_of, wall, write_walls


@pytest.mark.slow
def test_text_counts_where_it_stays(tmp_path):
    def score(place):
        frames = [frame.copy() for frame in wall("blue", 2, (480, 270))]
        for time, frame in enumerate(frames if place else []):
            cv2.putText(frame, "Breaking news today", place(time), cv2.FONT_HERSHEY_SIMPLEX, 1, (255, 255, 255), 2)
        write_video(tmp_path / "a.mp4", frames, 10)
        return after(OverlaidText(), [row_of(tmp_path / "a.mp4")], tmp_path)[0].scores["text"]

    assert 0.04 < score(lambda time: (80, 240)) < 0.15
    assert score(lambda time: (80, 30 + 12 * time)) == score(None) == 0


def test_without_the_extra_the_remedy_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"needs onnxruntime; run `pip install \"kinoloom\[curate\]\"`"):
        OverlaidText()


def test_agreement_follows_the_rows_own_frames_and_its_caption_of_the_day(tmp_path, monkeypatch):
    def share_named(frames, caption):
        return np.mean([colour_of(frame) in caption for frame in frames])

    monkeypatch.setattr(agreement, "Agreement", lambda *_: share_named)
    clip = write_walls(tmp_path / "a.mp4", "red", "blue")
    for texts, scores in {("blue",): 1, ("red",): 0, ("red", "blue"): 0.5, (): None}.items():
        (row,) = after(CaptionAgreement("any"), [row_of(clip, 3, 6, captions=tuple(map(Caption, texts)))], tmp_path)
        assert row.scores.get("agreement") == scores
