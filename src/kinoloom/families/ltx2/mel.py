"""The log-mel spectrogram that LTX-2's audio VAE takes."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

_WINDOW = 1024
_FLOOR = 1e-5


def log_mel(waveform: Tensor, rate: int, hop: int, bands: int) -> Tensor:
    """A float32 waveform [channels, samples] as [channels, 1 + samples // hop, bands].

    Frame k is centred on sample k·hop. Its magnitudes, not their squares, are summed into bands of Slaney's scale and
    norm, from 0 Hz to half of `rate`, and their natural log is taken.
    """
    frames = 1 + waveform.shape[1] // hop
    waveform = F.pad(waveform, (0, max(_WINDOW // 2 + 1 - waveform.shape[1], 0)))  # enough to be reflected
    window = torch.hann_window(_WINDOW, device=waveform.device)
    magnitudes = torch.stft(waveform, _WINDOW, hop, window=window, pad_mode="reflect", return_complex=True).abs()
    filters = mel_filter_bank(_WINDOW // 2 + 1, bands, 0.0, rate / 2, rate, norm="slaney", mel_scale="slaney")
    return (magnitudes.mT[:, :frames] @ magnitudes.new_tensor(filters)).clamp(min=_FLOOR).log()
