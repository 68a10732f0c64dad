import numpy as np
import pytest

from kinoloom.data.decode import decode
from tests.data.formats.cosmos.sets import drawn, first_window, imagined, png, scanned, source_of, write


@pytest.mark.parametrize(
    ("size", "frames", "keys", "expected"),
    [
        ((1920, 1080), 20, {"size_table": "720"}, (1280, 704)),
        ((1080, 1920), 20, {"size_table": "720"}, (704, 1280)),
        ((600, 800), 20, {"size_table": "480p"}, (480, 640)),
        ((1920, 1080), 20, {"size_table": "1024"}, (1280, 768)),
        ((1920, 1080), 1, {"size_table": "1024"}, (1360, 768)),
        ((1920, 1080), 20, {"size_table": "256", "aspect": "1,1"}, (256, 256)),
        ((1920, 1080), 20, {"size_table": "256", "source": "v0/aspect_ratio_4_3/wdinfo.json"}, (320, 256)),
    ],
)
def test_size_tables(tmp_path, size, frames, keys, expected):
    assert first_window(source_of(tmp_path, [imagined("a", frames, size=size)], **keys)).size == expected


def padded(tmp_path, picture, size):
    folder = write(tmp_path / "clips", {"a.png": png(picture), "a.txt": "noise"})
    return drawn(scanned(folder, tmp_path, fit="pad", resolution=size))[0]


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def test_padding_mirrors_the_picture_and_is_black_in_the_loss_mask(tmp_path):
    picture = noise(32, 21)
    example = padded(tmp_path, picture, (32, 32))
    (pixels,), (mask,) = decode([*example.targets, *example.masks])
    assert np.array_equal(pixels, picture[[5, 4, 3, 2, 1, *range(21), 19, 18, 17, 16, 15, 14]])
    assert mask[5:26].min() == 255 and not mask[:5].any() and not mask[26:].any()


def test_a_pad_as_wide_as_the_picture_repeats_its_edge(tmp_path):
    picture = noise(8, 32)
    ((pixels,),) = decode(padded(tmp_path, picture, (32, 32)).targets)
    assert np.array_equal(pixels, picture[:, [0] * 12 + list(range(8)) + [7] * 12])


def test_a_picture_that_fills_its_bucket_needs_no_mask(tmp_path):
    assert padded(tmp_path, noise(64, 64), (32, 32)).masks == ()


def test_a_clips_own_mask_is_padded_with_black_where_its_target_is_padded(tmp_path):
    mask = np.zeros((41, 128, 3), np.uint8)  # alone, it would scale to 21 rows and not the target's 20
    mask[:, :64] = 255
    row = {"image": "a.png", "caption": "noise", "mask": "m.png"}
    write(tmp_path, {"a.png": png(noise(510, 163)), "m.png": png(mask), "rows.jsonl": row})
    (example,) = drawn(scanned(tmp_path / "rows.jsonl", tmp_path, fit="pad", resolution=(64, 32)))
    expected = np.zeros((32, 64), bool)
    expected[6:26, :32] = True
    assert np.array_equal(decode(example.masks)[0][0, ..., 0] > 127, expected)
