"""The forecast of memory with sound, beside what torch's allocator reports."""

from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch

from benchmarks.common import peak_bytes
from benchmarks.models import recipe_of
from kinoloom.core.machine import GIB, Machine
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.peak import Forecaster
from kinoloom.engine.forecast.phases import JobForecaster
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.training.trainer import RankBatch
from kinoloom.families.base import AUDIO_CODEC
from tests.engine.memory.networks import LORA, trainer_of, workload_of
from tests.miniatures import ltx2

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("level", "lora"), [("none", None), ("full", LORA)])
@pytest.mark.parametrize("family", ["nano", "ltx2"])
def test_a_step_with_sound_is_forecast_near_its_peak(tmp_path, family, level, lora):
    """The frame rate is so low that leaving the sound out would show."""
    model = ltx2.save(ltx2.build(heads=16), tmp_path) if family == "ltx2" else {"family": "nano", "blocks": 6}
    workload = replace(workload_of(model, lora, (64, 64), 17), audio_fps=0.5)

    def train():
        trainer = trainer_of(workload, checkpointing=level, batch=1)
        sample = workload.sample(trainer.network)
        trainer.step(1, RankBatch([sample], sample, 1))

    settings = TrainSettings(checkpointing=level, optimizer="adamw", batch=1)
    forecast = Forecaster(workload, torch.float32, 1).peak(settings, ParallelSettings())
    assert forecast.total == pytest.approx(peak_bytes(train), rel=0.04)


def test_the_released_vocoder_takes_no_more_than_every_phase_allows_it(tmp_path):
    from kinoloom.families.ltx2.costs import SOUND_MARGIN, SOUND_PIECE

    vocoder = torch.no_grad()(ltx2.LTX2VocoderWithBWE().eval())
    one, two = (peak_bytes(lambda frames=frames: vocoder(torch.zeros(1, 2, frames, 64))) for frames in (100, 200))
    measured = one + (two - one) * ((SOUND_PIECE + 2 * SOUND_MARGIN) / 25 - 1)
    workload = workload_of(ltx2.make(tmp_path), LORA)
    assert 1 < workload.family.audio_codec_bytes / measured < 1.25

    demands = Demands(workload, workload, workload, frozenset({AUDIO_CODEC}))
    forecaster = JobForecaster(replace(demands, encoders=frozenset()), "float32", Machine(32 * GIB, 24 * GIB))
    assert forecaster.usage(recipe_of(workload), "validation").gpu_bytes > measured
    forecaster = JobForecaster(demands, "float32", Machine(32 * GIB, 24 * GIB))
    assert forecaster.usage(recipe_of(workload), "cache").gpu_bytes > measured


@pytest.mark.parametrize("version", ["2.0", "2.3"])
@torch.no_grad()
def test_long_sound_is_decoded_in_pieces_and_is_as_if_whole(version):
    """The codec has the released layers, and so sees as far, but is narrow."""
    from kinoloom.families.ltx2.codecs import SoundCodec

    vae = diffusers.AutoencoderKLLTX2Audio(base_channels=8, latent_channels=2, mel_bins=16).eval()
    vocoder, lengths = ltx2.vocoder(version).eval(), []
    for part in (vae, vocoder):
        ltx2.unsettle(part)
    for buffer in (each for each in vocoder.buffers() if not each.any()):
        buffer += 0.1 * torch.rand_like(buffer)
    codec, latents = SoundCodec(vae, lambda: vocoder), torch.randn(8, 570)
    whole = codec._samples(latents)
    vocoder.register_forward_pre_hook(lambda _, inputs: lengths.append((inputs[0].shape[2] + 3) // 4))
    np.testing.assert_allclose(codec.decode(latents), whole, atol=1e-4 * whole.std())
    assert lengths == [314, 378, 134]
