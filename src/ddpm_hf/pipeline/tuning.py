"""Fitting a pipeline's fast sampler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..errors import check_range
from ..images import Given
from ..models.classes import ClassIndex
from ..models.info import KEY
from ..samplers import tuning
from . import chains, guidance

if TYPE_CHECKING:
    from .pipeline import DDPMPipeline


@torch.no_grad()
def tune(
    pipe: "DDPMPipeline",
    step_counts: Sequence[int] | None = None,
    num_images: int | None = None,
    seed: int = 0,
    precision: str = "auto",
    condition_image: Given | None = None,
) -> dict[int, tuning.Fit]:
    """Fit `sampler="fast"` to this model. `save_pretrained` keeps the fits.

    Args:
        step_counts: The step counts to fit for (default: 4, 5, 6, 8, 10, 12, 15 and 20).
        num_images: Trajectories, half to fit to and half to judge by (default: 64).
        seed: Fixes their noise.
        precision: As in a call of the pipeline.
        condition_image: For a paired model: conditions like those that it will get, which are taken in turn.

    Returns:
        The fits that beat the default, by step count, each with its `error` and `error_before` in grey levels.
    """
    pipe.check_is_diffusion("be tuned")
    total = pipe.num_train_timesteps
    step_counts = step_counts or [count for count in tuning.USUAL_COUNTS if count <= total]
    num_images = num_images or tuning.USUAL_PICTURES
    check_range("num_images", num_images, 4, whole=True)
    for count in step_counts:
        check_range("step_counts", count, 1, min(tuning.REFERENCE_STEPS // 2, total), whole=True)
    noise = chains.noise_source(pipe, torch.Generator().manual_seed(seed), num_images)
    x = chains.starting_noise(pipe, num_images, noise)
    classes = len(pipe.class_names)
    labels = [ClassIndex(number % classes) for number in range(num_images)] if classes else None
    paired = pipe.read_conditions(condition_image)
    paired = None if paired is None else paired[torch.arange(num_images) % len(paired)]
    denoiser = pipe.denoiser(num_images, precision, labels, 1.0, paired, guidance.usual_scale(pipe))
    fits = tuning.tune(denoiser, pipe.diffusion, x, step_counts, pipe.progress_options.get("disable", False))
    plans = {str(count): fit.plan.to_json() for count, fit in fits.items()}
    record = {"signature": chains.fit_signature(pipe, denoiser), "plans": plans} if plans else None
    pipe.scheduler.register_to_config(**{KEY: {"fast_sampler": record} if record else {}})
    return fits
