import json
import pickle
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco

from kinoloom.core.errors import UnusableError
from kinoloom.data.controls.objects import read_labels, run_lengths
from kinoloom.data.index.clip import Stream
from kinoloom.data.specs import FrameSlice
from tests.data.controls.objects import coded


def labels(data, shape):
    frames, height, width = shape
    stream = Stream("objects", "rle", width=width, height=height, frames=frames, fps=Fraction(1))
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return read_labels(data, FrameSlice(stream, (width, height)), list(range(frames)))[..., 0]


@settings(deadline=None, derandomize=True)
@given(arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=7)))
def test_any_volume_that_pycocotools_codes_is_read_back(volume):
    assert np.array_equal(labels([coded(volume)], volume.shape), volume)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 2**24), min_size=1, max_size=30))
def test_long_runs_and_their_negative_differences_are_read_back(runs):
    text = coco.frPyObjects({"counts": runs, "size": [sum(runs), 1]}, sum(runs), 1)["counts"]
    assert run_lengths(text).tolist() == runs


@settings(deadline=None, derandomize=True)
@given(st.text(st.characters(min_codepoint=40, max_codepoint=130)) | st.lists(st.integers()) | st.none())
def test_arbitrary_counts_are_read_or_refused(counts):
    with suppress(UnusableError):
        entry = {"segmentation_mask_rle": {"data": {"counts": counts}, "mask_shape": [1, 2, 3]}}
        assert labels([entry], (1, 2, 3)).shape == (1, 2, 3)


def test_smaller_objects_lie_on_top_and_the_hundred_largest_are_kept():
    volumes = [(np.arange(120) < size).reshape(1, 1, 120) for size in range(1, 121)]
    found = labels(pickle.dumps([coded(volume) for volume in volumes]), (1, 1, 120))
    assert found[0, 0].tolist() == [100] * 20 + list(range(100, 0, -1))


@pytest.mark.parametrize("data", [[coded(np.ones((2, 2, 3)))], [{"phrase": "no mask"}], b"[1", pickle.dumps(print)])
def test_short_or_damaged_objects_are_refused_by_name(data):
    with pytest.raises(UnusableError, match="objects"):
        labels(data, (3, 2, 3))
