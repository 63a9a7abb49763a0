"""The parts of one sampling job: its noise, its sampler and its steps."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from .. import samplers
from ..diffusion.schedules import spaced_timesteps
from ..errors import InputError, check_range
from ..models.execution import Network, device_of
from ..models.info import KEY
from ..runtime.progress import progress_bar
from ..samplers import Denoiser, Noise, Request, Sampler, Step, tuning

if TYPE_CHECKING:
    from .pipeline import DDPMPipeline

Generators = torch.Generator | list[torch.Generator] | None


def noise_source(pipe: "DDPMPipeline", generator: Generators, count: int) -> Noise:
    if isinstance(generator, list) and len(generator) != count:
        raise InputError(f"got a list of {len(generator)} generators for {count} pictures")
    device = pipe.execution_device
    return lambda like: randn_tensor(tuple(like.shape), generator, device, torch.float32)


def starting_noise(pipe: "DDPMPipeline", count: int, noise: Noise, given: Tensor | None = None) -> Tensor:
    """x_T, (count, *pipe.sample_shape)."""
    shape = (count, *pipe.sample_shape)
    if given is None:
        return noise(torch.empty(shape, device="meta"))
    if given.shape != shape:
        raise InputError(f"latents have shape {tuple(given.shape)}, but the model needs {shape}")
    return given.to(pipe.execution_device, torch.float32)


def step_count(pipe: "DDPMPipeline", asked: int | None) -> int:
    """A student's further steps would change nothing, so they are not taken."""
    total, own = pipe.num_train_timesteps, pipe.student_steps
    if asked is not None:
        check_range("num_inference_steps", asked, own or 1, total, whole=True)
    return own or asked or total


def make_sampler(
    pipe: "DDPMPipeline", name: str, count: int, start: int, noise: Noise, denoiser: Denoiser, memoryless: bool = False
) -> Sampler:
    """`count` steps from timestep `start` to the clean picture."""
    scheduler = pipe.ddpm_scheduler
    is_whole = start == len(scheduler) - 1
    timesteps = scheduler.grid(count) if is_whole else spaced_timesteps(start + 1, count, "linspace")
    find_fit = partial(_stored_fit, pipe, denoiser, count) if is_whole else lambda: None
    return samplers.build(name, Request(scheduler.diffusion, start, timesteps, noise, memoryless, find_fit))


def fit_signature(pipe: "DDPMPipeline", denoiser: Denoiser) -> str:
    return tuning.signature(cast(Network, denoiser.network).fingerprint, pipe.diffusion, pipe.sample_shape)


def _stored_fit(pipe: "DDPMPipeline", denoiser: Denoiser, count: int) -> dict[str, Any] | None:
    record = pipe.ddpm_scheduler.config.get(KEY, {}).get("fast_sampler")
    is_offloaded = device_of(pipe.unet).type == "meta"  # so the weights cannot be hashed
    if not record or str(count) not in record["plans"] or denoiser.guidance_scale != 1 or is_offloaded:
        return None
    return record["plans"][str(count)] if record["signature"] == fit_signature(pipe, denoiser) else None


def take_steps(pipe: "DDPMPipeline", denoiser: Denoiser, sampler: Sampler, x: Tensor) -> Iterator[Step]:
    """The sampling loop, with the pipeline's progress bar."""
    with progress_bar("Sampling", len(sampler.timesteps), **pipe.progress_options) as progress:
        for step in samplers.run(denoiser, sampler, x):
            yield step
            progress.update()
    pipe.maybe_free_model_hooks()
