"""The parts of a file that a manifest's row names."""

from fractions import Fraction

import pytest

from kinoloom.data.decode import decode
from kinoloom.data.plan.draws import Draws, DrawSettings
from tests.data.formats.files import entries, image, jsonl, outcomes, video, write
from tests.io.media.clips import numbers


def examples(corpus, steps):
    draws = Draws(corpus, DrawSettings(caption_dropout=0), 0)
    return [draws.at(step + 1, 0).example for step in range(steps)]


def test_each_of_panda_70ms_timestamps_is_a_clip_with_its_own_caption(root, corpus):
    video(root / "a.mp4", frames=48, fps=8)
    times = "[['0:00:00.000', '0:00:02.000'], ['0:00:04.000', '0:00:06.000']]"
    rows = write(root / "list.csv", f"videoID,url,timestamp,caption\nabc,a.mp4,\"{times}\",\"['Red.', 'Blue.']\"\n")
    found = corpus(rows, fps=8.0, resolution=[144, 64])
    assert outcomes(found.sources[0]) == {"a.mp4@0-2": "Red.", "a.mp4@4-6": "Blue."}
    starts = {(each.spec.captions[0], numbers(decode(each.targets)[0])[0]) for each in examples(found, 6)}
    assert starts == {("Red.", 0), ("Red.", 5), ("Red.", 10), ("Blue.", 32), ("Blue.", 37), ("Blue.", 42)}


@pytest.mark.parametrize(
    "span",
    [
        {"timestamp": ["0:00:01.5", "0:00:03"]},
        {"timestamps": [[1.5, 3]]},
        {"timestamp": "0:01.5 - 0:03"},
        {"timestamp": "(1.5, 3.0)"},
        {"timestamp": "[1.5,\xa03]"},
        {"start_frame": 12, "end_frame": "24"},
        {"start": 1.5, "end": 3, "timestamp": "2024-05-01"},
    ],
)
def test_every_way_to_write_one_span_gives_the_same_clip(root, scan, span):
    video(root / "a.mp4", frames=48, fps=8)
    [clip] = scan(jsonl(root / "list.jsonl", {"video": "a.mp4", "caption": "x", **span})).index
    assert (clip.start, clip.end, clip.fault) == (Fraction(3, 2), 3, "")


@pytest.mark.parametrize("timestamp", ["2024-05-01", "2024-05-01T10:00:00", 1714557600, ""])
def test_a_date_is_no_span(root, scan, timestamp):
    video(root / "a.mp4")
    assert outcomes(scan(jsonl(root / "l.jsonl", {"video": "a.mp4", "caption": "x", "timestamp": timestamp}))) == {
        "a.mp4": "x"
    }


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"timestamp": [[0, 1], [2, 3]], "caption": ["a", "b", "c"]}, "one for each of its 2 timestamps"),
        ({"timestamp": [0, 1, 2]}, "give [start, end]"),
        ({"start_frame": 9, "end_frame": 3}, "a frame after its start_frame"),
        ({"start_frame": 1.5}, "the number of a frame"),
    ],
)
def test_a_span_that_cannot_be_told_is_a_rejection(root, scan, row, cause):
    video(root / "a.mp4")
    [entry] = entries(scan(jsonl(root / "list.jsonl", {"video": "a.mp4", "caption": "x"} | row))).values()
    assert cause in entry["reason"]


@pytest.mark.parametrize(("edition", "given"), [(2, {8: 99, 13: 13, 18: 18}), (1, {8: 99, 13: 99, 18: 99})])
def test_a_first_frame_belongs_to_the_first_window_alone(root, corpus, edition, given):
    video(root / "a.mp4", frames=24, fps=8)
    image(root / "first.png", number=99)
    rows = jsonl(root / "list.jsonl", {"video": "a.mp4", "caption": "x", "start": 1, "first_frame": "first.png"})
    found = examples(corpus(rows, tasks={"i2v": 1}, fps=8.0, resolution=[144, 64], edition=edition), 3)

    def first(slices):
        return numbers(decode(slices)[0])[0]

    assert {first(each.targets): first(each.spec.conditions[0].slices) for each in found} == given


def test_a_folder_of_frames_plays_in_the_order_of_its_numbers(root, corpus):
    for number in range(1, 18):
        image(root / f"fade/frame{number}.png", number=number)
    found = corpus(jsonl(root / "list.jsonl", {"video": "fade", "caption": "x"}), frames=[17], resolution=[144, 64])
    assert numbers(decode(examples(found, 1)[0].targets)[0]) == list(range(1, 18))
