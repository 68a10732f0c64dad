"""Run-length coded objects, against pycocotools."""

import json
import pickle

import numpy as np
import pytest
from pycocotools import mask as coco

from kinoloom.data.controls.objects import read_labels
from kinoloom.data.index.clip import Stream
from kinoloom.data.specs import FrameSlice
from tests.data.controls.objects import coded
from tests.data.controls.test_objects import labels
from tests.fuzz.mutation import changed, damaged

SHAPE = (2, 5, 7)


def decoded(rle):
    """Call this only on a code that our reader took: pycocotools believes any other, and writes out of bounds."""
    pixels = int(np.prod(rle["mask_shape"]))
    code = {"counts": rle["data"]["counts"], "size": [pixels, 1]}
    if isinstance(code["counts"], list):
        assert all(type(count) is int for count in code["counts"])
        code = coco.frPyObjects(code, pixels, 1)
    return coco.decode(code).reshape(SHAPE)


def test_objects(fuzz):
    def case(chance):
        volume = np.random.default_rng(chance.getrandbits(32)).random(SHAPE) < chance.random()
        entry = coded(volume)
        code = entry["segmentation_mask_rle"]["data"]
        if chance.random() < 0.3:
            code["counts"] = np.diff(np.flatnonzero(np.diff(volume.ravel(), prepend=0)), prepend=0, append=70).tolist()
        elif chance.random() < 0.5:
            code["counts"] = damaged(code["counts"].encode(), chance, [b"0", b"o", b"P", b"O"]).decode("latin1")
        objects = changed([entry], chance, ["size", "counts"]) if chance.random() < 0.7 else [entry]
        found = labels(chance.choice([pickle.dumps, lambda each: json.dumps(each).encode()])(objects), SHAPE)
        if not objects:
            assert not found.any()
        elif (rle := objects[0]["segmentation_mask_rle"])["mask_shape"] == list(SHAPE):
            assert np.array_equal(found, decoded(rle))

    fuzz(case)


def entry(counts, shape):
    return {"segmentation_mask_rle": {"data": {"counts": counts}, "mask_shape": shape}}


BOMBS = {
    "huge frames": lambda: [entry([0, 9 * 11_000**2], [9, 11_000, 11_000])] * 100,
    "endless video": lambda: [entry([2**62] * 4, [2**64, 1, 1])],
    "one code many times": lambda: [entry("111" + "0" * 199_997, [200_000, 1, 1])] * 3000,
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs(refusal, name):
    def read():
        frame_slice = FrameSlice(Stream("objects", width=8, height=8, frames=1), (8, 8))
        assert read_labels(pickle.dumps(BOMBS[name]()), frame_slice, [0] * 9).shape == (9, 8, 8, 3)

    assert (refusal(read) is None) == (name == "huge frames")
