"""The VAEs' memory at released size, traced without storage, and what they give when tiled or run in parts."""

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from packaging.version import Version

from kinoloom.core.machine import GIB, Machine
from kinoloom.engine.forecast.tracker import MemoryTracker
from kinoloom.families import tiling
from kinoloom.families.base import CODEC, EncodeRequest
from kinoloom.families.tiling import choose_tile, codec_bytes, owner_dtype
from tests.miniatures import hunyuan15, kandinsky5, wan
from tests.real_size import releases

CPU, META = torch.device("cpu"), torch.device("meta")
SHAPES = [((848, 480), 49), ((480, 848), 121), ((640, 640), 1)]
OLDER_NORM = pytest.mark.xfail(
    Version(diffusers.__version__) < Version("0.38"),
    reason="its norm makes no float32 copy, so the formula is 11% over",
)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The `[model]` table of a release, written when first asked for."""
    made = {}

    def model(name):
        if name not in made:
            made[name] = releases.make(name, tmp_path_factory.mktemp("release"))
        return made[name]

    return model


def traced_bytes(family, size, frames, dtype, decode):
    codec = family.encoder(CODEC).load(META, dtype)
    width, height = family.geometry.latent_size(size)
    with torch.no_grad(), MemoryTracker() as tracker:
        if decode:
            shape = 1, family.channels, family.geometry.latent_frames(frames), height, width
            codec.render(torch.empty(shape, dtype=dtype, device=META))
        else:
            codec.posterior(torch.empty(1, 3, frames, size[1], size[0], dtype=dtype, device=META))
    return sum(weight.nbytes for weight in codec.vae.parameters()), max(each.activations for each in tracker.moments)


@pytest.mark.parametrize("decode", [False, True], ids=["encode", "decode"])
@pytest.mark.parametrize(
    ("name", "size", "frames", "tile"),
    [
        ("wan-1.3b", (832, 480), 1, 0),
        ("wan-1.3b", (832, 480), 13, 0),
        ("wan-5b", (1088, 256), 9, 512),
        ("hunyuan15", (848, 480), 1, 0),
        pytest.param("hunyuan15", (848, 480), 25, 0, marks=OLDER_NORM),
        pytest.param("hunyuan15", (576, 384), 9, 512, marks=OLDER_NORM),
        ("kandinsky5", (768, 512), 25, 0),
        ("kandinsky5-image", (1024, 1024), 1, 0),
    ],
)
def test_the_formula_is_a_little_over_the_trace(released, monkeypatch, name, size, frames, tile, decode):
    # On the meta device attention would make the matrix of scores, which no real kernel holds.
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda query, *_, **__: torch.empty_like(query))
    family = releases.family_of(released(name), vae_tile=tile)
    dtype = getattr(torch, owner_dtype(family))
    weights, activations = traced_bytes(family, size, frames, dtype, decode)
    assert weights == family.codec_cost().parameters * dtype.itemsize
    spare = (codec_bytes(family, size, frames, tile, dtype, decode) - weights) / activations
    assert 0.98 < spare / tiling._WORKSPACE < 1.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan-1.3b", "wan-5b", "hunyuan15", "kandinsky5", "ltx2.0", "ltx2.3"])
def test_the_flops_of_encoding_are_those_of_a_trace(released, monkeypatch, name):
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda query, *_, **__: torch.empty_like(query))
    family = releases.family_of(released(name))
    codec, frames = family.encoder(CODEC).load(META, torch.float32), 2 * family.geometry.temporal + 1
    codec.vae.requires_grad_(False)
    with torch.no_grad(), MemoryTracker() as tracker:
        codec.posterior(torch.empty(1, 3, frames, 256, 256, device=META))
    first, later = family.codec_cost().flops
    assert 256 * 256 * (first + later * (frames - 1)) == pytest.approx(tracker.flops, rel=0.01)


@pytest.mark.parametrize("name", ["wan-1.3b", "wan-5b", "hunyuan15", "kandinsky5"])
@pytest.mark.parametrize("gib", [14, 18, 24])
def test_the_tile_is_the_largest_that_fits_half_the_gpu(released, name, gib):
    family = releases.family_of(released(name))

    def need(tile):
        dtype = owner_dtype(family)
        return max(codec_bytes(family, *shape, tile, dtype, decode) for shape in SHAPES for decode in (False, True))

    tile = choose_tile(family, SHAPES, Machine(GIB, gib * GIB))
    assert need(tile) <= gib * GIB / 2
    assert tile == 0 or need(tile + 64) > gib * GIB / 2
    assert tile == choose_tile(family, SHAPES, Machine(gib * GIB), owner_dtype(family))


def test_a_large_gpu_needs_no_tile_and_only_a_tiny_one_gets_less_than_256(released):
    family = releases.family_of(released("hunyuan15"))
    assert [choose_tile(family, SHAPES, Machine(GIB, gib * GIB)) for gib in (24, 6, 2)] == [0, 256, 128]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("wan-1.3b", "float32"), ("hunyuan15", "float16"), ("kandinsky5", "float16"), ("cosmos", "bfloat16")],
)
def test_a_vae_computes_as_its_owner_does_on_a_gpu_and_in_float32_without(released, name, dtype):
    family = releases.family_of(released(name))
    assert (owner_dtype(family, Machine(GIB, GIB)), owner_dtype(family, Machine(GIB))) == (dtype, "float32")


@pytest.mark.parametrize("frames", [1, 5, 21])
@pytest.mark.parametrize(
    ("miniature", "vae_class"), [(hunyuan15, "AutoencoderKLHunyuanVideo15"), (kandinsky5, "AutoencoderKLHunyuanVideo")]
)
@torch.no_grad()
def test_frame_by_frame_equals_diffusers_on_the_whole_video(tmp_path, miniature, vae_class, frames):
    codec = releases.family_of(miniature.make(tmp_path)).encoder(CODEC).load(CPU, torch.float32)
    vae = getattr(diffusers, vae_class).from_pretrained(tmp_path / "vae")
    videos = torch.rand(2, 3, frames, 32, 48) * 2 - 1
    mean, std = codec.posterior(videos)
    for place, video in enumerate(videos):
        theirs = vae.encode(video[None]).latent_dist
        torch.testing.assert_close((mean[place], std[place]), (theirs.mean[0], theirs.std[0]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(codec.render(mean[:1]), vae.decode(mean[:1]).sample, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("miniature", [wan, hunyuan15, kandinsky5])
@torch.no_grad()
def test_tiles_leave_no_step_where_they_meet(tmp_path, miniature):
    """A seam is a jump, between two columns, in how the picture differs from the untiled one."""
    model = miniature.make(tmp_path)
    whole, tiled = (releases.family_of(model, vae_tile=t).encoder(CODEC).load(CPU, torch.float32) for t in (0, 256))
    latents = whole(EncodeRequest(CODEC), [np.random.default_rng(0).integers(0, 256, (1, 64, 384, 3), np.uint8)])[
        "mean"
    ]
    expected = whole.decode(latents).astype(float)
    butted = np.concatenate([whole.decode(half) for half in latents.chunk(2, dim=3)], axis=2)

    def jump(picture, column):
        return np.abs(np.diff((picture - expected)[:, :, column - 1 : column + 1], axis=2)).mean()

    overlap = 192, 256
    assert 0 < max(jump(tiled.decode(latents), column) for column in overlap) < 0.5 * jump(butted, 192)
