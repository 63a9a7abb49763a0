"""The `fast` sampler: each next state is a linear mix of the state and the estimates of x_0 so far.

With no preparation the mix is a predictor-corrector for the probability-flow ODE. `tuning` fits it to a model.
"""

import base64
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..diffusion import Diffusion
from .loop import Sampler

HISTORY = 4  # estimates that a step can mix: the solver needs three, and a fit gets one more
TERMS = HISTORY + 3  # the state, the latest estimates, the first estimate, the starting noise
RINGS = 7  # of spatial frequency: the mean, and about an octave each for a side of 64 pixels
# Above this noise-to-signal ratio a state is pure noise, and an ε output's error would be multiplied by it.
MAX_SIGMA = 160.0
DEFAULT_POWER = 0.3  # of `warped_timesteps`; empirical, and measured by benchmarks/sampling.py
# Root mean squares of x̂_0: the most that a trained ε model's first estimate has, and what is signal in a poor one's.
PLAUSIBLE_SIZE, SIGNAL_SIZE = 1.7, 0.3


@dataclass(frozen=True)
class Plan:
    """The timesteps of a `fast` sampler, and what each step mixes."""

    timesteps: list[int]
    weights: Tensor  # (steps, TERMS, bands): one band, or two for each ring of `Spectrum`

    def to_json(self) -> dict[str, Any]:
        packed = base64.b64encode(self.weights.numpy().astype("<f4").tobytes()).decode()
        return {"timesteps": self.timesteps, "weights": packed}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Plan":
        weights = torch.tensor(np.frombuffer(base64.b64decode(record["weights"]), "<f4"))
        return cls(record["timesteps"], weights.view(len(record["timesteps"]), TERMS, -1))


class Spectrum:
    """Splits pictures into brightness and colour, and into rings of spatial frequency.

    Coarse shapes settle early in the chain and fine detail late, so each band wants its own mix.
    """

    def __init__(self, like: Tensor) -> None:
        channels, height, width = like.shape[1:]
        self.size = height, width
        # An orthonormal cosine basis of the channels, whose first vector is their mean.
        index = torch.arange(channels)
        basis = torch.cos(math.pi * index[:, None] * (index + 0.5) / channels)
        self.basis = (basis / basis.norm(dim=1, keepdim=True)).to(like.device)
        cycles = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width)) * max(self.size)
        octaves = cycles.clamp(min=1).log2() / math.log2(max(2.0, 0.75 * max(self.size)))
        ring = torch.where(cycles == 0, 0, 1 + (octaves * (RINGS - 1)).long().clamp(max=RINGS - 2))
        self.band = (ring + RINGS * (index > 0)[:, None, None]).to(like.device)

    def of(self, x: Tensor) -> Tensor:
        return torch.fft.rfft2(torch.einsum("kc,bchw->bkhw", self.basis, x), norm="ortho")

    def mix(self, terms: list[Tensor], weights: Tensor) -> Tensor:
        """Return the picture whose spectrum is `terms` weighted by (TERMS, bands)."""
        mixed = sum(weight * term for weight, term in zip(weights.to(self.band.device)[:, self.band], terms))
        return torch.einsum("kc,bkhw->bchw", self.basis, torch.fft.irfft2(mixed, self.size, norm="ortho"))


class Terms:
    """Collects what a step mixes, in the order of a plan's weights. The first estimate fills an empty history."""

    def __init__(self) -> None:
        self.recent: deque[Tensor] = deque(maxlen=HISTORY)
        self.first: list[Tensor] = []

    def add(self, x: Tensor, x0: Tensor) -> list[Tensor]:
        if not self.first:
            self.first = [x0, x]
            self.recent.extend([x0] * HISTORY)
        self.recent.appendleft(x0)
        return [x, *self.recent, *self.first]


class Estimates:
    """Estimates x̂_0 along one chain: unclipped, as the ODE has it, unless the network's errors would take over.

    An error in μ comes out thousands of times larger, so μ models are always clipped. An error in ε is multiplied
    by σ. A trained model's first estimate still looks like a picture; by how far a barely trained one's does not, we
    know its error, and shrink each estimate as a Wiener filter would.
    """

    def __init__(self, diffusion: Diffusion) -> None:
        self.diffusion = diffusion
        self.error: Tensor | None = None  # in ε, (B, 1, 1, 1)

    def __call__(self, output: Tensor, x: Tensor, t: int) -> Tensor:
        diffusion = self.diffusion
        prediction = diffusion.predict(output, x, t)
        if diffusion.prediction_type == "mu":
            return diffusion.clip(prediction).x0
        if diffusion.prediction_type != "epsilon" or diffusion.clip_range is None:
            return prediction.x0
        sigma = float(diffusion.snr(t).rsqrt())
        if self.error is None:
            size = prediction.x0.square().mean((1, 2, 3), keepdim=True).sqrt()
            self.error = (size - PLAUSIBLE_SIZE * diffusion.clip_range).clamp(min=0) / sigma
        shrunk = prediction.x0 / (1 + (self.error * (sigma / SIGNAL_SIZE)) ** 2)
        return torch.where(self.error > 0, shrunk.clamp(-diffusion.clip_range, diffusion.clip_range), shrunk)


def fast(diffusion: Diffusion, plan: Plan) -> Sampler:
    """Return the sampler that follows `plan`."""
    terms = Terms()
    estimate = Estimates(diffusion)
    spectrum: Spectrum | None = None

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal spectrum
        x0 = estimate(output, x, plan.timesteps[index])
        weights = plan.weights[index]
        if weights.shape[1] > 1:
            spectrum = spectrum or Spectrum(x)
            return x0, spectrum.mix(terms.add(spectrum.of(x), spectrum.of(x0)), weights)
        mixed = torch.zeros_like(x)
        for weight, term in zip(weights[:, 0].tolist(), terms.add(x, x0)):
            if weight:
                mixed.add_(term, alpha=weight)
        return x0, mixed

    return Sampler(plan.timesteps, advance)


def _sigmas(diffusion: Diffusion, start: int) -> np.ndarray:
    """Return the noise-to-signal ratios of the timesteps that a plan from `start` may use."""
    sigmas = diffusion.snr(torch.arange(start + 1)).rsqrt().numpy()
    return sigmas[: max(1, int((sigmas <= MAX_SIGMA).sum()))]


def warped_timesteps(
    diffusion: Diffusion, count: int, start: int, last_sigma: float, power: float, centre: float = 1.0
) -> list[int]:
    """Return up to `count` distinct timesteps, even in arctan((σ / centre)^power) and so densest near σ = centre."""
    sigmas = _sigmas(diffusion, start)
    count = min(count, len(sigmas))
    warped = np.arctan((sigmas / centre) ** power)
    lowest = min(int(np.abs(sigmas - last_sigma).argmin()), len(sigmas) - count, len(sigmas) // (2 * count))
    targets = np.linspace(warped[-1], warped[lowest], count)[::-1]
    rising = np.interp(targets, warped, np.arange(len(sigmas))).round().astype(int)
    # Where targets crowd onto one timestep, push them apart.
    ramp = np.arange(count)
    rising = np.minimum(np.maximum.accumulate(rising - ramp), len(sigmas) - count) + ramp
    return rising[::-1].tolist()


def solver_plan(diffusion: Diffusion, timesteps: list[int]) -> Plan:
    """Return UniPC of order 2 (Zhao et al. 2023), written as weights.

    With λ = log(√ᾱ / √(1 - ᾱ)), the ODE says that x / √(1 - ᾱ) grows by the integral of e^λ x̂_0 dλ. Each step
    extrapolates x̂_0 over its own interval, and redoes the previous interval now that its far end is known.
    """
    t = torch.tensor(timesteps)
    lam, noise = 0.5 * diffusion.snr(t).log().numpy(), diffusion.scales(t)[1].numpy()
    weights, predicted = np.zeros((len(t), TERMS)), np.zeros(2)
    for i in range(len(t) - 1):
        row = np.zeros(3)
        if i > 0:
            row[1:] -= predicted
            row += _quadratic_weights(lam[i - 2 : i + 1][::-1]) if i > 1 else predicted[0] * np.array([0.5, 0.5, 0])
        slope = 0.5 * (lam[i + 1] - lam[i]) / (lam[i] - lam[i - 1]) if i > 0 else 0.0
        predicted = (np.exp(lam[i + 1]) - np.exp(lam[i])) * np.array([1 + slope, -slope])
        row[:2] += predicted
        weights[i, 0], weights[i, 1:4] = noise[i + 1] / noise[i], noise[i + 1] * row
    weights[-1, 1] = 1
    return Plan(timesteps, torch.from_numpy(weights).float()[:, :, None])


def _quadratic_weights(nodes: np.ndarray) -> np.ndarray:
    """Return weights on values at three `nodes` that integrate e^λ times their parabola from nodes[1] to nodes[0]."""
    h = nodes[0] - nodes[1]
    moments = [-np.expm1(-h)]  # of u^k e^u over [-h, 0], by parts
    for k in (1, 2):
        moments.append(-((-h) ** k) * np.exp(-h) - k * moments[-1])
    return np.exp(nodes[0]) * np.linalg.solve(np.vander(nodes - nodes[0], increasing=True).T, moments)


def default_plan(diffusion: Diffusion, count: int, start: int) -> Plan:
    """Return the plan of an untuned model. With few steps it ends at more noise, since faint noise would waste one."""
    return solver_plan(diffusion, warped_timesteps(diffusion, count, start, 8 / count**2, DEFAULT_POWER))
