"""The stand-ins for released weights are like the released files."""

import pytest
import torch
from safetensors.torch import load_file

from tests.real_size import parts, releases
from tests.real_size.hollow import write_file, write_pickle

DIGESTS = [
    ("WAN_1_3B", True, "9269f8db9040a9d860eaca435be61814"),
    ("WAN_14B", True, "aafcfd9672c3a2456dc46e1cb6e52c70"),
    ("WAN_14B", False, "cb104773c6c2cb6df4f9529ad5c60d0b"),
    ("WAN_5B", True, "1f5ab7703c6fc803fdded85ff040c316"),
    ("WAN_VAE", True, "ccc42284ea13e1ad04693284c7a09be6"),
    ("WAN_5B_VAE", True, "e1de6c02cdac79f8b739f4d3698cd216"),
    ("UMT5", True, "9c8818c2cbea55eca56c7b447df170da"),
    ("QWEN", True, "8004730443f55db63092006dd9f7110e"),
]
"""Published by DiffSynth-Studio in its model configs, for files under the owner's names or diffusers'."""


@pytest.mark.parametrize(("part", "native", "published"), DIGESTS)
def test_names_and_shapes_have_the_published_digest(part, native, published):
    assert parts.digest(getattr(parts, part).tensors(native=native)) == published


@pytest.mark.parametrize(
    ("part", "dtype", "published"),
    [
        ("HUNYUAN15", torch.float32, 33_306_632_192),
        ("HUNYUAN15_VAE", torch.float16, 2_521_292_758),
        ("BYT5", torch.float16, 438_643_184),
        ("SIGLIP", torch.float16, 856_505_640),
    ],
)
def test_a_file_has_the_published_size_but_for_its_header(tmp_path, part, dtype, published):
    status = write_file(tmp_path / "part.safetensors", getattr(parts, part).tensors(dtype, native=True)).stat()
    assert abs(status.st_size - published) < 20_000
    assert status.st_blocks * 512 < 20e6


def test_the_libraries_read_hollow_files(tmp_path):
    tensors = {"a": torch.empty(3, 5, device="meta"), "b": torch.empty(4, dtype=torch.bfloat16, device="meta")}
    stored = load_file(write_file(tmp_path / "a.safetensors", tensors))
    pickled = torch.load(write_pickle(tmp_path / "a.pth", tensors), mmap=True)
    for name, tensor in tensors.items():
        assert (stored[name].shape, stored[name].dtype) == (tensor.shape, tensor.dtype)
        assert stored[name].count_nonzero() == 1
        assert torch.equal(pickled[name], torch.zeros_like(stored[name]))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("ltx")) for name in releases.RELEASES]
)
def test_every_release_passes_the_check_of_its_weights(tmp_path, name):
    family = releases.family_of(releases.make(name, tmp_path))
    assert family.weights_on_disk
    family.check_weights()
