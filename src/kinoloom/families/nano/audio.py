"""A codec for sound that has no weights."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kinoloom.core import rng
from kinoloom.families.base import EncodeRequest, Tensors
from kinoloom.families.nano import SOUND

_HOP = SOUND.rate // SOUND.tokens_per_second
_WINDOW = 2 * _HOP
_INSTANTS = 8
"""The loudness is measured this often in a token, which keeps a click sharp."""
_BANDS = SOUND.latent_channels - _INSTANTS
_EXPONENT, _GAIN, _SILENCE = 0.15, 5.0, -1.0
"""A power p becomes the latent gain·p^exponent + silence, which grows about as loudness is heard to."""
_ROUNDS = 24


class SpectrumCodec:
    """A token is a sixteenth of a second: its power in 40 mel bands up to 8 kHz, and its power at 8 instants.

    It keeps pitch, loudness and timing. It keeps no phase, so speech comes back as a hoarse whisper.
    """

    def __init__(self) -> None:
        mels = torch.log1p(torch.fft.rfftfreq(_WINDOW, 1 / SOUND.rate) / 700)
        places = mels / mels[-1] * (_BANDS - 1)
        self.bands = (1 - (places - torch.arange(_BANDS)[:, None]).abs()).clamp(min=0)
        """Triangles that sum to 1 at every frequency, [bands, frequencies]."""
        self.window = torch.hann_window(_WINDOW)
        self.scale = 2 / (_WINDOW * self.window.square().sum())
        """What makes a spectrum's squares sum to the power of its sound."""

    def __call__(self, request: EncodeRequest, sounds: list[NDArray[np.float32]]) -> Tensors:
        wave = torch.from_numpy(sounds[0]).mean(0)
        wave = functional.pad(wave, (0, -len(wave) % _HOP))
        powers = torch.cat([self.bands @ self._spectra(wave).abs().square() * self.scale, _instants(wave)])
        return {"mean": _GAIN * powers**_EXPONENT + _SILENCE}

    def decode(self, latents: Tensor) -> NDArray[np.float32]:
        """Noise is given the bands' spectrum by Griffin and Lim's method, and then the instants' loudness."""
        powers = ((latents.float().cpu() - _SILENCE).clamp(min=0) / _GAIN) ** (1 / _EXPONENT)
        bands, instants = powers.split([_BANDS, _INSTANTS])
        magnitudes = (self._spread(bands) / self.scale).sqrt()
        wave = torch.from_numpy(rng.normal((latents.shape[1] * _HOP,), "nano", "phase"))
        for _ in range(_ROUNDS):
            wave = self._wave(torch.polar(magnitudes, self._spectra(wave).angle()))
        gains = (instants / _instants(wave).clamp(min=1e-12)).sqrt().T.reshape(1, 1, -1)
        return (wave * functional.interpolate(gains, len(wave), mode="linear")[0]).clamp(-1, 1).numpy()

    def _spread(self, bands: Tensor) -> Tensor:
        """A spectrum with these powers in its bands. Richardson and Lucy's updates gather a tone between two bands."""
        spectrum = torch.ones(self.bands.shape[1], bands.shape[1])
        for _ in range(_ROUNDS):
            spectrum = spectrum * (self.bands.T @ (bands / (self.bands @ spectrum).clamp(min=1e-20)))
        return spectrum

    def _spectra(self, wave: Tensor) -> Tensor:
        """The spectrum of a window round each token, [frequencies, tokens]."""
        padded = functional.pad(wave, (_HOP // 2, _HOP // 2))
        return torch.stft(padded, _WINDOW, _HOP, window=self.window, center=False, return_complex=True)

    def _wave(self, spectra: Tensor) -> Tensor:
        """The inverse of `_spectra`, whose windows sum to 1."""
        early, late = torch.fft.irfft(spectra.T, _WINDOW).split(_HOP, dim=1)
        halves = functional.pad(early, (0, 0, 0, 1)) + functional.pad(late, (0, 0, 1, 0))
        return halves.flatten()[_HOP // 2 : -_HOP // 2]


def _instants(wave: Tensor) -> Tensor:
    """The power of each eighth of each token, [instants, tokens]."""
    return wave.view(-1, _INSTANTS, _HOP // _INSTANTS).square().mean(2).T
