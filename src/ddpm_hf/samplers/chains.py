"""Samplers that follow a grid of timesteps: the paper's chain, DDIM, diffusers' own, and inpainting."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..diffusion import Diffusion
from ..diffusion.process import per_picture
from .loop import Noise, Sampler

JUMPS = 25  # as in RePaint's 250 steps with a jump length of 10


def ancestral(diffusion: Diffusion, timesteps: Sequence[int], noise: Noise) -> Sampler:
    """Return the sampler of algorithm 2 in the paper."""
    following = [*timesteps[1:], -1]

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        t, t_prev = timesteps[index], following[index]
        prediction = diffusion.clip(diffusion.predict(output, x, t))
        z = noise(x) if t_prev >= 0 else torch.zeros_like(x)
        return prediction.x0, diffusion.p_sample(prediction, x, t, t_prev, z)

    return Sampler(timesteps, advance)


def ddim(diffusion: Diffusion, timesteps: Sequence[int]) -> Sampler:
    """Return DDIM (Song et al. 2021) with η = 0. As in diffusers, x̂_0 is clipped and the direction is not."""
    following = [*timesteps[1:], -1]

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        t, t_prev = timesteps[index], following[index]
        prediction = diffusion.predict(output, x, t)
        clipped = diffusion.clip(prediction).x0
        correction = per_picture(diffusion.scales(t_prev)[0], x) * (clipped - prediction.x0)
        return clipped, diffusion.ddim_step(prediction.x0, x, t, t_prev) + correction

    return Sampler(timesteps, advance)


def foreign(scheduler: Any, count: int, generator: Any) -> Sampler:
    """Return a sampler that uses any diffusers scheduler as it is."""
    scheduler.set_timesteps(count)
    extra = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor | None, Tensor]:
        result = scheduler.step(output, scheduler.timesteps[index], x, **extra)
        return getattr(result, "pred_original_sample", None), result.prev_sample

    return Sampler(scheduler.timesteps, advance, lambda x: x * scheduler.init_noise_sigma, scheduler.scale_model_input)


def repaint(diffusion: Diffusion, chain: Sampler, known: Tensor, mask: Tensor, resamples: int, noise: Noise) -> Sampler:
    """Run a memoryless `chain` where `mask` is true and keep `known` elsewhere (RePaint, Lugmayr et al. 2022).

    Each stretch of the chain is walked `resamples` times, noised back to its start in between, so that
    the new pixels come to agree with the known ones.
    """
    levels: Sequence[int] = [*chain.timesteps, -1]
    count = len(chain.timesteps)
    stretch = max(1, count // JUMPS)
    order = [
        index
        for start in range(0, count, stretch)
        for _ in range(resamples)
        for index in range(start, min(start + stretch, count))
    ]

    def advance(position: int, x: Tensor, output: Tensor) -> tuple[Tensor | None, Tensor]:
        index = order[position]
        x0, x = chain.advance(index, x, output)
        x = torch.where(mask, x, diffusion.q_sample(known, levels[index + 1], noise(x)))
        if position + 1 < len(order) and order[position + 1] <= index:
            x = diffusion.q_sample(x, levels[order[position + 1]], noise(x), t_from=levels[index + 1])
        return x0, x

    return Sampler([levels[index] for index in order], advance)
