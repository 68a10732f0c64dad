"""How noise levels are drawn for training."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Annotated, Literal

from numpy.random import Generator
from pydantic import Field, PositiveFloat, PositiveInt

from kinoloom.core.errors import InputError
from kinoloom.core.flow import shifted
from kinoloom.core.settings import Count, Probability, Settings
from kinoloom.core.settings.marks import ChangesStep
from kinoloom.io.console import warn

Timesteps = Literal[
    "uniform",
    "lognorm",
    "mix",
    "mode",
    "logsnr",
    "flux_shift",
    "flux2_shift",
    "qwen_shift",
    "krea2_shift",
    "ideogram4_shift",
    "qinglong_flux",
    "qinglong_qwen",
    "token_shift",
]
SigmaRange = tuple[float, float]

_MARGIN = 1e-5
_MOST_TRIES = 1_000_000
_SHIFT_LINES = {
    "flux_shift": (2, 4096, 1.15),
    "flux2_shift": (1, 4096, 1.15),
    "qwen_shift": (2, 8192, 0.9),
    "krea2_shift": (2, 6400, 1.15),
}
"""A patch's side, a number of patches in a frame, and log(shift) there. It is linear in that number, and 0.5 at 256."""
_MIXTURES = {
    "mix": {"lognorm": 0.7, "uniform": 1.0},
    "qinglong_flux": {"flux_shift": 0.79, "logsnr": 0.9, "low_noise": 1.0},
    "qinglong_qwen": {"qwen_shift": 0.95, "low_noise": 1.0},
}
"""The samplers that make up each mixture, with their cumulative shares."""
_LOW_NOISE_LOGSNR = 5.36
_TOKEN_SHIFT = (1024, 0.95), (4096, 2.05)
"""Two points of the line that gives the mean of logit(σ) from a stream's tokens. It goes on past both."""
_STRETCHED_QUANTILES = 0.005, 0.999
_LEAST_STRETCHED, _UNIFORM_SHARE = 1e-3, 0.1
_READERS = {
    "shift": {"uniform", "lognorm", "mode"},
    "logit_mean": {"lognorm", "token_shift", *_SHIFT_LINES},
    "logit_std": {"lognorm", "token_shift", *_SHIFT_LINES},
    "logsnr_mean": {"logsnr"},
    "logsnr_std": {"logsnr"},
    "mode_scale": {"mode"},
}
"""The samplers that read each key."""


class SigmaSettings(Settings):
    """The keys of `[train]` that decide each sample's noise level."""

    timesteps: ChangesStep[Timesteps] = "lognorm"
    """How noise levels are drawn."""
    shift: ChangesStep[PositiveFloat] = 3.0
    """Timestep shift. Above 1, more steps are spent near noise."""
    logit_mean: ChangesStep[float] = 0.0
    """The mean of the normal distribution under `lognorm`. Above 0, more steps are spent near noise."""
    logit_std: ChangesStep[PositiveFloat] = 1.0
    """The standard deviation of the normal distribution under `lognorm`."""
    logsnr_mean: ChangesStep[float] = 0.0
    """The mean of the log signal-to-noise ratio under `logsnr`. Below 0, more steps are spent near noise."""
    logsnr_std: ChangesStep[PositiveFloat] = 1.0
    """The standard deviation of the log signal-to-noise ratio under `logsnr`."""
    mode_scale: ChangesStep[Annotated[float, Field(ge=-1, le=1.75)]] = 1.29
    """How strongly `mode` favours middling noise. 0 is uniform."""
    min_sigma: ChangesStep[Probability] = 0.0
    """The lowest noise level to train on."""
    max_sigma: ChangesStep[Probability] = 1.0
    """The highest noise level to train on."""
    sigma_limits: ChangesStep[Literal["rescale", "truncate"]] = "rescale"
    """Whether the whole distribution is squeezed between `min_sigma` and `max_sigma`, or cut off at them."""
    sigma_levels: ChangesStep[PositiveInt | None] = None
    """Round each noise level up to one of so many that are evenly spaced, such as 1000."""
    timestep_buckets: ChangesStep[Count] = 1
    """Stratify the noise levels: each run of so many samples has one from each equally likely range."""
    high_noise_share: ChangesStep[Annotated[float, Field(gt=0, lt=1)] | None] = None
    """The share of the steps that train the high-noise expert of two. By default, its share of the noise levels."""
    timestep_offset: ChangesStep[Annotated[float, Field(ge=0, le=1)]] = 0.0
    """Added in training to the timestep, 1000·σ, that the network is told. musubi-tuner adds 1."""

    def draw_sigma(
        self,
        rng: Generator,
        latent_size: tuple[int, int],
        expert: SigmaRange = (0.0, 1.0),
        quantile: float | None = None,
        tokens: int = 0,
    ) -> float:
        """Draw a noise level that `expert` serves, for a stream of `tokens` with latent frames of a (width, height).

        The first try is made at `quantile` of the distribution, if one is given. Later tries are free, so a uniformly
        drawn quantile leaves the distribution as it is.
        """
        for _ in range(_MOST_TRIES):
            sigma, quantile = self._unlimited(rng, latent_size, tokens, quantile), None
            if self.sigma_limits == "rescale":
                sigma = self.min_sigma + (self.max_sigma - self.min_sigma) * sigma
            if self.sigma_levels:
                sigma = math.ceil(sigma * self.sigma_levels) / self.sigma_levels
            if self.min_sigma <= sigma <= self.max_sigma and self.serves(expert, sigma):
                return sigma
        raise InputError(
            f"train.timesteps = {self.timesteps!r} almost never gives a noise level from "
            f"{max(self.min_sigma, expert[0]):g} to {min(self.max_sigma, expert[1]):g}; widen the limits, or move the "
            "distribution into them."
        )

    def serves(self, expert: SigmaRange, sigma: float) -> bool:
        """Whether a noise level goes to an expert. A network chooses by the timestep that it is told."""
        told = sigma + self.timestep_offset / 1000
        return expert[0] <= told and (told < expert[1] or expert[1] == 1)

    def check_sigmas(self, experts: Sequence[SigmaRange]) -> None:
        """Refuse limits that leave a trained expert nothing, and warn of keys that the sampler does not read."""
        low, high = self.min_sigma, self.max_sigma
        if low > high:
            raise InputError(f"train.min_sigma ({low:g}) is above train.max_sigma ({high:g}); swap them.")
        for start, end in experts:
            if not any(self.serves((start, end), sigma) for sigma in (low, high)) and not low < start < high:
                raise InputError(
                    f"train.min_sigma and max_sigma allow noise levels from {low:g} to {high:g}, but an expert that "
                    f"learns serves {start:g} to {end:g}; widen them, or set model.trains to the other expert."
                )
        for key in sorted(self.unread_sigma_keys() & self.model_dump(exclude_unset=True, exclude_defaults=True).keys()):
            warn(f"train.{key} has no effect with timesteps = {self.timesteps!r}; remove the key.")
        if self.high_noise_share is not None and len(experts) == 1:
            warn("train.high_noise_share has no effect unless two experts learn; remove the key.")
        if self.sigma_limits == "truncate" and (low, high) == (0, 1):
            warn("train.sigma_limits has no effect without train.min_sigma or max_sigma; set one, or remove the key.")

    def unread_sigma_keys(self) -> set[str]:
        """The keys that have no effect under this sampler."""
        samplers = _MIXTURES.get(self.timesteps, {self.timesteps})
        return {key for key, readers in _READERS.items() if readers.isdisjoint(samplers)}

    def _unlimited(self, rng: Generator, latent_size: tuple[int, int], tokens: int, quantile: float | None) -> float:
        sampler: str = self.timesteps
        if sampler == "token_shift":
            return self._token_shifted(rng, tokens, quantile)
        if sampler in _MIXTURES:
            choice = rng.random()
            sampler = next(name for name, share in _MIXTURES[sampler].items() if choice < share)
        if sampler in ("uniform", "mode"):
            t = rng.random() if quantile is None else quantile
            if sampler == "mode":
                t = 1 - t - self.mode_scale * (math.cos(math.pi * t / 2) ** 2 - 1 + t)
        else:
            normal = rng.standard_normal() if quantile is None else NormalDist().inv_cdf(_inside(quantile))
            mean, std = self._logit(sampler, *latent_size)
            t = _sigmoid(mean + std * normal)
        return shifted(_inside(t), self.shift if sampler in _READERS["shift"] else 1)

    def _token_shifted(self, rng: Generator, tokens: int, quantile: float | None) -> float:
        """A logit-normal draw whose mean grows with the tokens, stretched so that its tails reach 0 and 1."""
        uniform, quantile = rng.random() < _UNIFORM_SHARE, rng.random() if quantile is None else quantile
        if uniform:
            return _LEAST_STRETCHED + (1 - _LEAST_STRETCHED) * quantile
        (few, low), (many, high) = _TOKEN_SHIFT
        logit = NormalDist(self.logit_mean + low + (high - low) * (tokens - few) / (many - few), self.logit_std)
        # These are distances from 1, which keep their precision when a long video puts all three next to it.
        drawn, first, last = (_sigmoid(-logit.inv_cdf(each)) for each in (_inside(quantile), *_STRETCHED_QUANTILES))
        sigma = (first - drawn) / (first - last)
        return min(sigma if sigma >= _LEAST_STRETCHED else 2 * _LEAST_STRETCHED - sigma, 1.0)

    def _logit(self, sampler: str, width: int, height: int) -> tuple[float, float]:
        """The mean and standard deviation of logit(t). A timestep shift s adds log(s) to that mean."""
        if sampler == "logsnr":  # logit(σ) = −log(SNR) / 2
            return -self.logsnr_mean / 2, self.logsnr_std / 2
        if sampler == "low_noise":
            return -_LOW_NOISE_LOGSNR / 2, 0.5
        if sampler == "ideogram4_shift":
            return math.log(width * height / 32**2) / 2, 1.5
        if sampler in _SHIFT_LINES:
            patch, patches, log_shift = _SHIFT_LINES[sampler]
            slope = (log_shift - 0.5) / (patches - 256)
            return self.logit_mean + 0.5 + slope * ((width // patch) * (height // patch) - 256), self.logit_std
        return self.logit_mean, self.logit_std


def expert_name(expert: SigmaRange) -> str:
    """The name in logs of the expert that serves a range of sigma. A network that serves them all has none."""
    if expert[1] < 1:
        return "low_noise"
    return "high_noise" if expert[0] > 0 else ""


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(min(-x, 700)))  # exp overflows above 709


def _inside(t: float) -> float:
    """Squeeze [0, 1] so that it touches neither end."""
    return _MARGIN + (1 - 2 * _MARGIN) * t
