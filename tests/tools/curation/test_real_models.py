"""Released models, on pictures whose content is known. The photographs are scikit-image's."""

import cv2
import numpy as np
import pytest
from skimage import data

from kinoloom import curate
from kinoloom.io.media import read_frames, write_image, write_video
from kinoloom.tools.curation.controls.stages import DETECTOR, TRACKER, ObjectMasks
from tests.tools.curation.hub import SMOLVLM, downloaded
from tests.tools.curation.stages import after, manifest_in, row_of

pytestmark = pytest.mark.slow


def test_smolvlm_names_what_a_clip_and_a_still_show(tmp_path):
    write_video(tmp_path / "source/1.mp4", [data.chelsea()[:, time : time + 400] for time in range(30)], 10)
    write_image(tmp_path / "source/2.png", data.coffee())
    model = downloaded(SMOLVLM)
    result = curate(tmp_path / "source", out=tmp_path / "out", captioner=model, length=["short"], caption_frames=2)
    cat, coffee = manifest_in(tmp_path / "out")
    assert result["failures"] == [] and cat["captioner"] == model
    assert "cat" in cat["caption"].lower() and "coffee" in coffee["caption"].lower()


def test_sam_follows_the_ball_that_is_named_and_not_the_other(tmp_path):
    down, across = np.mgrid[:256, :384]
    lawn = (data.grass()[:256, :384, None] * np.array([0.4, 0.8, 0.3])).astype(np.uint8)
    truth = np.array([np.hypot(across - 90 - 25 * time, down - 170) < 45 for time in range(4)])
    frames = [cv2.circle(lawn.copy(), (310, 60), 40, (30, 60, 220), -1) for _ in truth]
    write_video(tmp_path / "a.mp4", np.where(truth[..., None], np.uint8([220, 30, 30]), frames), 4)

    stage = ObjectMasks(tmp_path, ["a red ball"], downloaded(DETECTOR), downloaded(TRACKER))
    (row,) = after(stage, [row_of(tmp_path / "a.mp4", "0.25")], tmp_path)
    mask = read_frames(row.columns["mask"], fps=4, indices=[1, 2, 3], size=(384, 256))[..., 0] > 127
    assert ((mask & truth[1:]).sum((1, 2)) / (mask | truth[1:]).sum((1, 2))).min() > 0.9
