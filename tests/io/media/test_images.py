"""Stills, animations and folders of frames."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.io.media import FOLDER_FPS, MediaInfo, probe, read_frames, read_video, verify
from tests.io.media.clips import HEIGHT, RED, WIDTH, Pixels, distance, flat, numbered, numbers

pillow_heif.register_heif_opener()

# How a camera stores an upright picture under each EXIF orientation.
STORED: dict[int, Callable[[Pixels], Pixels]] = {
    1: lambda frame: frame,
    2: np.fliplr,
    3: lambda frame: np.rot90(frame, 2),
    4: np.flipud,
    5: lambda frame: frame.swapaxes(0, 1),
    6: np.rot90,
    7: lambda frame: np.rot90(frame, 2).swapaxes(0, 1),
    8: lambda frame: np.rot90(frame, -1),
}


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".avif", ".heic"])
def test_every_exif_orientation_comes_out_upright(tmp_path: Path, suffix: str) -> None:
    for orientation, store in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = tmp_path / f"photo{suffix}"
        Image.fromarray(store(numbered(5))).save(path, exif=exif.tobytes())
        info = probe(path)
        assert (info.width, info.height, info.still) == (WIDTH, HEIGHT, True)
        assert np.abs(read_video(path)[0].astype(int) - numbered(5)).mean() < 6


def test_a_still_is_one_frame_that_answers_any_index(tmp_path: Path) -> None:
    path = tmp_path / "misnamed.mp4"
    Image.fromarray(numbered(7)).save(path, "BMP")
    assert probe(path).frames_at(1000) == 1
    assert np.array_equal(read_video(path, fps=1000), [numbered(7)])
    assert numbers(read_frames(path, fps=16, indices=[0, 9, 500], size=(72, 32), start_seconds=3)) == [7, 7, 7]
    with pytest.raises(InputError, match="needs 2"):
        read_video(path, frames=2)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (8, 8), 90), 90),
        ("bilevel.png", Image.new("1", (8, 8), 1), 255),
        ("deep.png", Image.new("I;16", (8, 8), 90 * 257), 90),
        ("deep.tif", Image.new("I;16B", (8, 8), 90 * 257), 90),
        ("float.tif", Image.new("F", (8, 8), 0.2), 51),
        ("print.jpg", Image.new("CMYK", (8, 8), (55, 195, 215, 0)), RED),
        ("palette.gif", Image.new("RGB", (8, 8), RED), RED),
        ("clear.png", Image.new("RGBA", (8, 8), (0, 255, 0, 0)), 255),
        ("clear.gif", Image.new("RGBA", (8, 8), (0, 255, 0, 0)), 255),
        ("clear.webp", Image.new("RGBA", (8, 8), (0, 255, 0, 0)), 255),
        ("veiled.png", Image.new("RGBA", (8, 8), (55, 55, 255, 102)), (175, 175, 255)),
        ("veiled_grey.png", Image.new("LA", (8, 8), (55, 102)), 175),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_becomes_rgb_on_white(tmp_path: Path, name: str, image: Image.Image, expected: object) -> None:
    image.save(tmp_path / name)
    assert distance(read_video(tmp_path / name), expected) <= 1


def test_hidden_colour_does_not_bleed_when_scaled(tmp_path: Path) -> None:
    pixels = flat((255, 255, 255, 255))
    pixels[:, ::2] = (0, 255, 0, 0)
    Image.fromarray(pixels).save(tmp_path / "logo.png")
    assert distance(read_video(tmp_path / "logo.png", size=(16, 16)), 255) <= 1


def test_an_embedded_profile_is_applied_and_a_broken_one_ignored(tmp_path: Path) -> None:
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    for profile, expected in [(swapped, RED[::-1]), (b"not a profile", RED)]:
        Image.fromarray(flat(RED)).save(tmp_path / "photo.png", icc_profile=profile)
        assert distance(read_video(tmp_path / "photo.png"), expected) <= 1


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png", ".avif"])
def test_an_animation_keeps_its_delays(tmp_path: Path, suffix: str) -> None:
    first, *rest = (Image.fromarray(numbered(number)) for number in range(4))
    path = tmp_path / f"loop{suffix}"
    first.save(path, save_all=True, append_images=rest, duration=[100, 300, 100, 200])
    assert probe(path) == MediaInfo(WIDTH, HEIGHT, 4, Fraction(40, 7), Fraction(7, 10))
    assert numbers(read_video(path, fps=10)) == [0, 1, 1, 1, 2, 3, 3]
    assert numbers(read_video(path, start_seconds=0.4)) == [2, 3]
    verify(path)


def test_a_gif_without_delays_plays_as_in_a_browser(tmp_path: Path) -> None:
    first, *rest = (Image.fromarray(numbered(number)) for number in range(3))
    first.save(tmp_path / "loop.gif", save_all=True, append_images=rest, duration=0)
    assert probe(tmp_path / "loop.gif").fps == 10


def test_a_jpeg_with_a_depth_map_is_a_still(tmp_path: Path) -> None:
    path = tmp_path / "portrait.jpg"
    Image.fromarray(numbered(3)).save(path, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    assert numbers(read_video(path)) == [3]


def test_a_folder_of_frames_is_a_video_in_the_order_of_its_numbers(tmp_path: Path) -> None:
    for number, name in [(1, "1.png"), (10, "10.PNG"), (2, "2.jpg")]:
        Image.fromarray(numbered(number)).save(tmp_path / name)
    (tmp_path / "._1.png").write_bytes(b"litter")
    (tmp_path / "caption.txt").write_text("a caption")
    assert probe(tmp_path) == MediaInfo(WIDTH, HEIGHT, 3, Fraction(FOLDER_FPS), Fraction(3, FOLDER_FPS))
    assert numbers(read_video(tmp_path)) == [1, 2, 10]

    (tmp_path / "3.png").write_bytes(b"not an image")
    with pytest.raises(UnusableError, match=r"3\.png is not an image"):
        verify(tmp_path)


@pytest.mark.parametrize(("suffix", "mode"), [("ppm", "RGB"), ("pgm", "L"), ("pbm", "1")])
def test_netpbm_images_which_cosmos_sets_may_hold(tmp_path: Path, suffix: str, mode: str) -> None:
    image = Image.fromarray(numbered(5)).convert(mode)
    image.save(tmp_path / f"a.{suffix}")
    assert np.array_equal(read_video(tmp_path / f"a.{suffix}")[0], image.convert("RGB"))
