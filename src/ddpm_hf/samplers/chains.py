"""Samplers that take one step at a time, with no memory."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..diffusion import Diffusion
from ..diffusion.process import per_picture
from .loop import Sampler
from .request import Noise, Request


def build_ddpm(request: Request) -> Sampler:
    return ancestral(request.diffusion, request.timesteps, request.noise)


def build_ddim(request: Request) -> Sampler:
    return ddim(request.diffusion, request.timesteps)


def ancestral(diffusion: Diffusion, timesteps: Sequence[int], noise: Noise) -> Sampler:
    """Algorithm 2 of the paper."""
    following = [*timesteps[1:], -1]

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        t, t_prev = timesteps[index], following[index]
        prediction = diffusion.clip(diffusion.predict(output, x, t))
        z = noise(x) if t_prev >= 0 else torch.zeros_like(x)
        return prediction.x0, diffusion.p_sample(prediction, x, t, t_prev, z)

    return Sampler(timesteps, advance)


def ddim(diffusion: Diffusion, timesteps: Sequence[int]) -> Sampler:
    """Song, Meng and Ermon 2021, with η = 0. As in diffusers, x̂_0 is clipped and the direction is not."""
    following = [*timesteps[1:], -1]

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        t, t_prev = timesteps[index], following[index]
        prediction = diffusion.predict(output, x, t)
        clipped = diffusion.clip(prediction).x0
        correction = per_picture(diffusion.scales(t_prev)[0], x) * (clipped - prediction.x0)
        return clipped, diffusion.ddim_step(prediction.x0, x, t, t_prev) + correction

    return Sampler(timesteps, advance)


def foreign(scheduler: Any, count: int, generator: Any) -> Sampler:
    """Any other diffusers scheduler, used as it is."""
    scheduler.set_timesteps(count)
    extra = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor | None, Tensor]:
        result = scheduler.step(output, scheduler.timesteps[index], x, **extra)
        return getattr(result, "pred_original_sample", None), result.prev_sample

    return Sampler(scheduler.timesteps, advance, lambda x: x * scheduler.init_noise_sigma, scheduler.scale_model_input)
