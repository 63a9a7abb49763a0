"""The noise schedule, and the timesteps that a shortened chain visits."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, check_choice, check_range

BETA_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace")
SPACINGS = ("linspace", "leading", "trailing")
MAX_BETA = 0.999
MAX_TIMESTEPS = 100_000


def make_betas(schedule: str, steps: int, start: float, end: float) -> Tensor:
    """Return β_1..β_T in float64. The schedules have diffusers' names."""
    check_choice("beta_schedule", schedule, BETA_SCHEDULES)
    check_range("num_train_timesteps", steps, 1, MAX_TIMESTEPS, whole=True)
    if schedule == "squaredcos_cap_v2":
        return _betas_of(_cosine_alpha_bar, steps)
    if schedule == "laplace":
        return _betas_of(_laplace_alpha_bar, steps)
    if not 0 < start <= end < 1:
        raise InputError(f"betas need 0 < beta_start <= beta_end < 1; got {start} and {end}")
    ramp = torch.linspace(0, 1, steps, dtype=torch.float64)
    if schedule == "scaled_linear":
        return (math.sqrt(start) + ramp * (math.sqrt(end) - math.sqrt(start))) ** 2
    if schedule == "sigmoid":
        ramp = torch.sigmoid(12 * ramp - 6)
    return start + ramp * (end - start)


def _cosine_alpha_bar(u: Tensor) -> Tensor:
    """Return the cosine schedule's ᾱ (Nichol and Dhariwal 2021, eq. 17)."""
    return torch.cos((u + 0.008) / 1.008 * math.pi / 2) ** 2


def _laplace_alpha_bar(u: Tensor) -> Tensor:
    """Return ᾱ for log-SNRs at the quantiles of a Laplace distribution, with diffusers' constants."""
    log_snr = -0.5 * torch.sign(0.5 - u) * torch.log(1 + 1e-6 - (1 - 2 * u).abs())
    return torch.sigmoid(log_snr).sqrt()


def _betas_of(alpha_bar: Callable[[Tensor], Tensor], steps: int) -> Tensor:
    curve = alpha_bar(torch.arange(steps + 1, dtype=torch.float64) / steps)
    return (1 - curve[1:] / curve[:-1]).clamp(max=MAX_BETA)


def with_zero_terminal_snr(betas: Tensor) -> Tensor:
    """Stretch √ᾱ so that it keeps its first value and ends at zero (Lin et al. 2023, algorithm 1)."""
    signal = torch.cumprod(1 - betas, 0).sqrt()
    alpha_bar = (signal[0] * (signal - signal[-1]) / (signal[0] - signal[-1])) ** 2
    return 1 - alpha_bar / torch.cat([alpha_bar.new_ones(1), alpha_bar[:-1]])


def spaced_timesteps(total: int, count: int, spacing: str, offset: int = 0) -> list[int]:
    """Return exactly `count` falling timesteps, which start within two strides of pure noise."""
    check_range("num_inference_steps", count, 1, total, whole=True)
    if count == 1:
        return [total - 1]
    rising: np.ndarray
    if spacing == "linspace":
        rising = np.linspace(0, total - 1, count).round()
    elif spacing == "trailing":
        rising = np.arange(total, 0, -total / count)[:count].round()[::-1] - 1
    else:
        stride, uncovered = divmod(total, count)
        # A whole stride is diffusers' grid; where it would stop far short of T, spread the remainder.
        rising = np.arange(count) * stride if uncovered <= stride else np.arange(count) * total // count
        rising = rising + min(offset, total - 1 - int(rising[-1]))
    return [int(t) for t in rising[::-1]]
