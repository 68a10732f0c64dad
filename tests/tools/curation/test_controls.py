"""Depth and masks, from the model to the pixels that a training step is given."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from kinoloom.data.decode import decode
from kinoloom.io.media import read_frames, read_video, write_image, write_video
from kinoloom.tools.curation.controls import objects
from kinoloom.tools.curation.controls.files import aligned_frames
from kinoloom.tools.curation.controls.stages import DepthMaps, ObjectMasks
from kinoloom.tools.curation.rows import write_manifest
from tests.data.plan.test_order import draws_of
from tests.io.media.clips import HEIGHT, WIDTH, numbered_clip, numbers
from tests.tools.curation.stages import after, row_of, wall, write_walls


def example_of(rows, out, **data):
    source = {"source": str(write_manifest(rows, out)), "default_caption": "a", "tasks": {"control": 1}}
    return draws_of(out, source | data).at(1, 0).example


def control_of(example):
    return decode(example.spec.conditions[0].slices)[0]


@pytest.mark.parametrize("trained_fps", [16.0, 24.0, 30.0])
@pytest.mark.parametrize(
    ("timing", "start", "end"),
    [
        ({"fps": 24}, Fraction(25, 24), Fraction(55, 24)),
        ({"fps": Fraction(30000, 1001)}, Fraction(31031, 30000), None),
        ({"fps": 24}, 0, 1),
        ({"milliseconds": [40 * n + 60 * (n // 7) for n in range(70)]}, Fraction("1.02"), Fraction("2.72")),
    ],
)
def test_a_control_shows_its_targets_frames_at_any_rate(tmp_path, timing, start, end, trained_fps):
    row = row_of(numbered_clip(tmp_path / "a.mp4", 70, **timing), start, end)
    with aligned_frames(row) as frames, frames.writer(tmp_path / "copy.mp4") as add:
        for frame in frames:
            add(frame)
    rows = [row.with_columns(controls={"copy": tmp_path / "copy.mp4"})]
    example = example_of(rows, tmp_path, fps=trained_fps, resolution=[WIDTH, HEIGHT], windows="full", frames=[81])
    assert numbers(control_of(example)) == numbers(decode(example.targets)[0])


def test_a_control_hours_into_a_video_takes_no_more_room(tmp_path):
    late = 3 * 3600
    clip = numbered_clip(tmp_path / "a.mkv", 12, milliseconds=[0, *range(1000 * late, 1000 * late + 440, 40)])
    with aligned_frames(row_of(clip, late)) as frames, frames.writer(tmp_path / "copy.mp4") as add:
        for frame in frames:
            add(frame)
    copy = read_frames(tmp_path / "copy.mp4", fps=25, indices=range(11), size=(WIDTH, HEIGHT), start_seconds=late)
    assert numbers(copy) == list(range(1, 12)) and (tmp_path / "copy.mp4").stat().st_size < 10_000


@pytest.fixture(scope="module")
def depth_model(tmp_path_factory):
    """Depth Anything in miniature. Its weights are random, so its output depends on the picture but means nothing."""
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config, DPTImageProcessorPil

    torch.manual_seed(0)
    backbone = Dinov2Config(
        hidden_size=8, num_hidden_layers=4, num_attention_heads=2, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
    )
    sizes = {"reassemble_hidden_size": 8, "neck_hidden_sizes": [4] * 4, "fusion_hidden_size": 8, "head_hidden_size": 8}
    model = DepthAnythingForDepthEstimation(DepthAnythingConfig(backbone_config=backbone, **sizes))
    for weight in model.head.parameters():
        torch.nn.init.uniform_(weight, 0, 1) if weight.shape[0] == 1 else torch.nn.init.normal_(weight)
    for weight in model.neck.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    processor = DPTImageProcessorPil(size={"height": 28, "width": 28}, keep_aspect_ratio=True, ensure_multiple_of=14)
    for part in (model, processor):
        part.save_pretrained(folder := tmp_path_factory.getbasetemp() / "depth")
    return str(folder)


def test_depth_is_the_libraries_own_and_training_reads_it(tmp_path, depth_model):
    from PIL import Image
    from transformers import pipeline

    row = row_of(write_walls(tmp_path / "a.mp4", "red", "blue", seconds=1, size=(64, 32)), 1, 2)
    example = example_of(after(DepthMaps(tmp_path, depth_model), [row], tmp_path), tmp_path, resolution=[64, 32])
    estimate = pipeline("depth-estimation", depth_model)
    theirs = [estimate(Image.fromarray(frame))["predicted_depth"].numpy() for frame in decode(example.targets)[0]]
    ours = control_of(example)[..., 0]
    assert np.corrcoef(ours.ravel(), np.ravel(theirs))[0, 1] > 0.95 and np.ptp(ours) > 200


def test_a_stills_depth_is_a_picture_which_is_made_again_if_it_is_deleted(tmp_path, depth_model):
    write_image(tmp_path / "a.png", wall("red")[0])
    for _ in range(2):
        (row,) = after(DepthMaps(tmp_path, depth_model), [row_of(tmp_path / "a.png")], tmp_path)
        assert read_video(row.columns["controls"]["depth"]).shape == (1, 36, 64, 3)
        row.columns["controls"]["depth"].unlink()


@pytest.fixture
def _white_is_the_object(monkeypatch):
    def tracker(frames, boxes):
        return ((frame.min(2) > 200).astype(np.uint8) for frame in frames)

    monkeypatch.setattr(objects, "Detector", lambda _: lambda frame, _: [(0, 0, 1, 1)] * int(frame.min(2).max() > 200))
    monkeypatch.setattr(objects, "Tracker", lambda _: tracker)


@pytest.mark.usefixtures("_white_is_the_object")
def test_an_object_that_enters_late_masks_the_loss_inside_the_crop(tmp_path):
    frames = np.pad(wall("blue", 4, (64, 32)), ((0, 0), (16, 16), (0, 0), (0, 0)))
    for time in range(25, 40):
        frames[time, 24:40, 2 * time - 48 : 2 * time - 32] = 255
    write_video(tmp_path / "a.mp4", frames, 10)
    rows = [row_of(tmp_path / "a.mp4", *span, crop=(0, 16, 64, 32)) for span in ((0, 2), (2, 4))]
    without, found = after(ObjectMasks(tmp_path, ["a square"], "", ""), rows, tmp_path)
    assert (without.columns, without.scores) == ({}, {"mask_area": 0})
    assert found.scores["mask_area"] == pytest.approx(0.75 / 8, rel=0.05)
    assert len(list((tmp_path / "controls").rglob("*.mp4"))) == 2

    example = example_of([found], tmp_path, resolution=[64, 32], fps=10.0, frames=[17], controls=["seg"])
    white = decode(example.targets)[0].min(3) > 200
    assert white[5:].any((1, 2)).all() and white.mean((1, 2)).max() == pytest.approx(1 / 8, rel=0.05)
    for shown in (decode(example.masks)[0], control_of(example)):
        assert ((shown[..., 0] > 127) != white).mean() < 0.002


@pytest.mark.usefixtures("_white_is_the_object")
def test_the_owners_mask_and_depth_are_left_alone(tmp_path):
    row = row_of(write_walls(tmp_path / "a.mp4", "red"), columns={"mask": "m.png", "controls": {"depth": "d.mp4"}})
    for stage in (ObjectMasks(tmp_path, ["a square"], "", ""), DepthMaps(tmp_path, "no model")):
        assert after(stage, [row], tmp_path) == [row]


def test_an_object_gets_one_box():
    dog, its_head, other_dog, shadow = (0, 0, 0.4, 1), (0.1, 0, 0.3, 0.3), (0.3, 0, 0.8, 1), (0.9, 0, 1, 1)
    assert objects.distinct([(0.4, its_head), (0.6, dog), (0.2, shadow), (0.35, other_dog)]) == [dog, other_dog]
