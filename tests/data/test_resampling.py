"""`data.resampling`, against Pillow's filters."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from kinoloom.data.decode import decode
from kinoloom.data.index.clip import TARGET
from kinoloom.data.index.streams import loose_stream
from kinoloom.data.specs import FrameSlice
from kinoloom.io.media import write_image

FILTERS = {name: Image.Resampling[name.upper()] for name in ("bilinear", "bicubic", "lanczos")}


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    grey = np.random.default_rng(0).integers(64, 192, (60, 80, 1), np.uint8)
    write_image(file := tmp_path_factory.mktemp("picture") / "noise.png", grey.repeat(3, axis=2))
    return file


@pytest.mark.parametrize("size", [(32, 24), (128, 96)])
@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_is_nearest_to_pillows_of_its_name(picture, name, size):
    (ours,) = decode([FrameSlice(loose_stream(picture, TARGET), size, resampling=name)])
    with Image.open(picture) as image:
        errors = {each: np.abs(np.asarray(image.resize(size, FILTERS[each]), int) - ours[0]).mean() for each in FILTERS}
    assert min(errors, key=errors.get) == name
    assert errors[name] < 1


def test_each_filter_has_its_own_pixels_and_cache_key(picture):
    usual = FrameSlice(loose_stream(picture, TARGET), (128, 96))
    other = replace(usual, resampling="area_lanczos")
    assert usual.identity() != other.identity()
    assert not np.array_equal(*decode([usual, other]))
