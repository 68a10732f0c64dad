"""The restricted reader, against what pickle, NumPy and torch write."""

import io
import os
import pickle
import tracemalloc
import zipfile
from collections import OrderedDict
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from kinoloom.core.errors import UnusableError
from kinoloom.io.pickles import load

KINDS = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.boolean_dtypes() | arrays.unicode_string_dtypes()
ARRAYS = arrays.arrays(KINDS, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
LEAVES = st.none() | st.integers() | st.floats() | st.text() | st.binary() | ARRAYS | ARRAYS.map(np.transpose)
VALUES = st.recursive(
    LEAVES | st.frozensets(st.integers()) | st.floats(width=16).map(np.float16),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner).map(OrderedDict),
    max_leaves=6,
)


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


@settings(max_examples=40, deadline=None)
@given(VALUES, st.integers(0, pickle.HIGHEST_PROTOCOL))
def test_containers_and_arrays_come_back(value, protocol):
    np.testing.assert_equal(load(pickle.dumps(value, protocol), "item"), value)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "int64", "bool", "float8_e4m3fn", "float8_e5m2"])
def test_tensors_come_back_as_arrays(kind):
    kind = getattr(torch, kind)
    whole = torch.arange(256, dtype=torch.uint8).view(kind) if "8" in str(kind) else torch.randn(256).mul(9).to(kind)
    tensors = [whole, whole.reshape(8, 32)[2:, 1::3].T, whole[7], whole[:0]]
    for data in (pickle.dumps(tensors), saved(tensors), saved(tensors, _use_new_zipfile_serialization=False)):
        for found, tensor in zip(load(data, "item"), tensors, strict=True):
            np.testing.assert_array_equal(found.astype(np.float64), tensor.double().numpy(), strict=True)


def test_anything_else_is_refused_by_name_and_not_run(tmp_path):
    marker = str(tmp_path / "ran")
    for value, name in [
        (Call(os.mkdir, (marker,)), r"\.mkdir"),
        (Call(eval, (f"open({marker!r}, 'w')",)), r"builtins\.eval"),
        (Call(torch.storage._load_from_bytes, (pickle.dumps(Call(os.mkdir, (marker,))),)), r"\.mkdir"),
        (np.array([{}], object), "an array of objects"),
        (torch.nn.Identity(), r"torch\.nn\.modules\.linear\.Identity"),
    ]:
        for data in (pickle.dumps([value]), saved([value])):
            with pytest.raises(UnusableError, match=f"^a.pkl holds .*{name}"):
                load(data, "a.pkl")
    assert not list(tmp_path.iterdir())


def bombs():
    nested = [0]
    for _ in range(60):
        nested = [nested, nested]
    yield pickle.dumps(nested)
    yield pickle.dumps(Call(bytearray, (10**10,)))
    yield pickle.dumps(Call(np.ndarray, ((10**10,),)))
    yield pickle.dumps(torch.zeros(1).expand(10**5, 10**5))
    yield b"\x80\x04\x8e" + (10**10).to_bytes(8, "little") + b"."
    yield b"\x80\x05\x96" + (10**10).to_bytes(8, "little") + b"."
    yield b"\x80\x04})" + b"\x85" * 20_000 + b"Ns."  # a key of tuples within tuples
    yield b"\x80\x04})" + b"2\x86" * 80 + b"Ns."  # and one that doubles at each level
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(20 << 20))
    yield file.getvalue()


def test_a_small_pickle_cannot_ask_for_much_memory():
    for data in bombs():
        tracemalloc.start()
        try:
            with pytest.raises(UnusableError):
                load(data, "item")
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()


def test_a_tensor_cannot_reach_past_its_storage():
    rebuild, (storage, *_) = torch.zeros(4).__reduce_ex__(2)
    for offset, strides in ((1, (1,)), (0, (2,)), (0, (-1,))):
        with pytest.raises(UnusableError):
            load(pickle.dumps(Call(rebuild, (storage, offset, (4,), strides, False, OrderedDict()))), "item")


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@settings(max_examples=100, deadline=None)
@given(st.integers(0, 600), st.binary(max_size=4), st.integers(0, 4))
def test_damage_gives_a_value_or_a_rejection(place, inserted, removed):
    data = pickle.dumps([{"a": np.ones((2, 2), np.float16)}, torch.ones(2)], 3)
    with suppress(UnusableError):
        assert "_Later" not in repr(load(data[:place] + inserted + data[place + removed :], "item"))
