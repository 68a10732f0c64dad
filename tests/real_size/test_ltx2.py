"""LTX-2 at its released size, with no storage: its files, its VAE's memory, and the plan of a LoRA."""

import pytest
import torch

import kinoloom
from kinoloom.core.machine import GIB
from kinoloom.families.ltx2.costs import released_parts
from kinoloom.families.tiling import codec_bytes
from tests.engine.forecast.jobs import real_recipe
from tests.real_size import ltx2, parts, releases
from tests.real_size.test_codecs import traced_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "published"), [("2.0", "aca7b0bbf8415e9c98360750268915fc"), ("2.3", "f3a83ecf3995dcc4fae2d27e08ad5767")]
)
def test_a_single_file_has_the_digest_that_diffsynth_published(version, published):
    assert parts.digest(ltx2.tensors(version)) == published


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.0", "2.3"])
def test_the_sizes_are_those_of_the_files_and_the_vaes_formula_is_over_its_trace(tmp_path, version):
    family = releases.family_of(releases.make(f"ltx{version}", tmp_path))
    released = {name: sum(each.values()) + each.get("vocoder", 0) for name, each in released_parts(version).items()}
    assert family.encoder_sizes() == pytest.approx(released, rel=0.01)
    assert family.prompt_bytes == (15_728_640 if version == "2.0" else 12_582_912)
    for decode in (False, True):
        weights, activations = traced_bytes(family, (960, 544), 89, torch.bfloat16, decode)
        assert 1.15 < (codec_bytes(family, (960, 544), 89, 0, "bfloat16", decode) - weights) / activations < 1.45


def test_a_lora_of_the_22b_model_fits_24_gb_and_64_gb_in_every_phase(tmp_path):
    result = kinoloom.plan(real_recipe(tmp_path, "ltx2.3", (960, 544), 89, fps=24), memory=24, host_memory=64)
    assert result["bucket"] == "960×544×89, 6,120 tokens and 93 of sound"
    assert result["proposal"]["lossy"] == []
    assert list(result["proposal"]["phases"]) == ["cache", "train", "validation", "sample", "export"]
    for usage in result["proposal"]["phases"].values():
        assert usage["gpu_bytes"] < 0.9 * 24 * GIB
        assert usage["host_bytes"] < 0.9 * 64 * GIB
