"""What nano's codec keeps of a sound."""

import numpy as np
import pytest

from kinoloom.families.nano.audio import SpectrumCodec
from tests.support import tone


def round_trip(wave):
    codec = SpectrumCodec()
    return codec.decode(codec(None, [wave])["mean"])


@pytest.mark.parametrize("hertz", [220, 494, 1000, 2500, 4000, 6500])
def test_a_tone_keeps_its_pitch_within_half_a_semitone_and_its_loudness(hertz):
    (wave,) = round_trip(tone(hertz, 1))
    assert np.average(np.arange(8001), weights=np.abs(np.fft.rfft(wave)) ** 2) == pytest.approx(hertz, rel=0.03)
    assert wave.std() == pytest.approx(tone(hertz, 1).std(), rel=0.15)


@pytest.mark.parametrize("seconds", [0.01, 0.25, 0.413, 0.98])
def test_a_click_keeps_its_time_within_10_ms(seconds):
    wave, start = np.zeros((1, 16_000), np.float32), round(seconds * 16_000)
    wave[0, start : start + 32] = np.random.default_rng(0).uniform(-0.8, 0.8, 32)
    assert np.abs(round_trip(wave)).argmax() / 16_000 == pytest.approx(seconds, abs=0.01)


def test_silence_stays_silent_and_a_part_of_a_token_is_filled():
    assert round_trip(np.zeros((1, 2500), np.float32)).tolist() == [[0] * 3000]
