import pytest

from kinoloom.data.corpus.accounts import statistics, summary
from tests.data.formats.files import entries, image, video, write


def test_the_summary_says_what_will_be_trained(root, scan):
    video(root / "a.mp4", "a", frames=60, fps=30)
    video(root / "b.mp4", "b", frames=24)
    video(root / "short.mp4", "short", frames=4)
    image(root / "still.png", "still")
    write(root / "empty.mp4", b"")
    source = scan(root, frames=[17], resolution=[96, 96], buckets=False, tasks={"t2v": 1, "i2v": 1})
    lines = [line.strip() for line in summary(source).splitlines()]
    assert lines[0] == f"{root}: 3 clips used, 2 rejected (1 too short, 1 empty)"
    assert lines[1].startswith("short.mp4 has 4 frames")
    assert [line.split(";")[0] for line in lines[3:]] == [
        "Clips: 2 videos (3.0 s), 1 image",
        "Task t2v: 3 clips",
        "Task i2v: 2 clips (left out: 1 only an image)",
        "still.png is one image, and i2v needs a video",
        "Buckets: 4 windows in 96×96×17 (3), 96×96×1 (1)",
        "Cropped: 3 clips, by 56% on average, 56% at most",  # 64 of 144 columns stay
        "Upscaled: 3 clips",
        "Retimed: 1 clip, to 24 fps",
        "Unused: 0.9 s (29%) is in no window",  # 51 of 72 frames are shown
    ]
    assert "Buckets" not in summary(source, windows=False)


@pytest.mark.parametrize("mode", ["head", "chunk", "slide", "uniform", "full"])
def test_unused_footage_is_what_the_listed_windows_leave(root, scan, mode):
    for frames in (12, 24, 60):
        video(root / f"{frames}.mp4", "x", frames=frames)
    source = scan(root, frames=[9], windows=mode, window_stride=11, window_count=3)
    shown = [
        {frame for each in entry["windows"] for frame in range(each["start"], each["start"] + each["frames"])}
        for entry in entries(source).values()
    ]
    assert statistics(source).footage.unused_seconds == pytest.approx((96 - sum(map(len, shown))) / 24)


def test_a_source_with_nothing_usable_has_a_summary_that_is_safe_to_print(root, scan):
    assert summary(scan(root)) == f"{root}: 0 clips used"
    write(root / "\x1b[2J\n.mp4", b"")
    assert "\\x1b[2J\\n.mp4 is empty" in summary(scan(root))


def test_tars_among_loose_clips_are_not_passed_over_in_silence(root, scan, capsys):
    video(root / "a.mp4", "a")
    write(root / "more/shard.tar", "")
    scan(root)
    assert "shard.tar and any other tars are not read" in capsys.readouterr().err


def test_a_remedy_fits_the_recipe_and_a_short_clip_shows_its_arithmetic(root, scan):
    image(root / "still.png", "a")
    video(root / "film.mp4", "a", frames=12, fps=24)
    text = summary(scan(root, tasks={"t2v": 1, "i2v": 1}, fps=16.0, frames=[9]))
    assert "i2v needs a video; it serves t2v." in text
    assert "film.mp4 has 8 frames at 16 fps (0.50 s of 24 fps video)" in text
