"""`training_loss`: the trainer's loss, for a loop of one's own."""

from functools import lru_cache
from typing import Any

import torch
from diffusers import SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ..errors import InputError
from ..objectives import Objective, fastest_loss
from ..scheduler import DDPMScheduler


def training_loss(
    model: Any,
    scheduler: SchedulerMixin,
    images: Tensor,
    class_labels: Tensor | None = None,
    *,
    loss: str | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw timesteps and noise for `images`, and return the mean loss of algorithm 1.

    Args:
        model: A `UNet2DModel`, which may have been through `optimize_unet` and `accelerator.prepare`.
        scheduler: Ours or one of diffusers'. It gives the noise schedule, and what the network predicts.
        images: (B, C, H, W) in [-1, 1], on the model's device.
        class_labels: (B,), for a network with a class embedding.
        loss: `balanced`, `simple` (eq. 14), `bound` or `hybrid`. Default: the one that learns soonest.
        generator: A CPU generator for both draws. Default: torch's own.
    """
    if images.ndim != 4 or not images.is_floating_point():
        raise InputError(f"images must be (B, C, H, W) floats in [-1, 1]; got {tuple(images.shape)} of {images.dtype}")
    objective = _objective(scheduler, scheduler.to_json_string(), loss)
    # Stratified timesteps come in order, so a place in the batch would otherwise always have the same noise level.
    t = objective.timesteps(len(images), generator)[torch.randperm(len(images), generator=generator)]
    noise = randn_tensor(tuple(images.shape), generator, images.device, torch.float32)
    labels = {} if class_labels is None else {"class_labels": class_labels}

    def network(x_t: Tensor, t: Tensor) -> Tensor:
        return model(x_t.to(images.dtype), t, **labels).sample.float()

    return objective.denoising_loss(network, images.float(), t, noise)


@lru_cache(maxsize=4)
def _objective(scheduler: SchedulerMixin, config: str, loss: str | None) -> Objective:
    """Build the tables once for each `config`, which callers may change on the same scheduler."""
    diffusion = DDPMScheduler.from_scheduler(scheduler).diffusion
    return Objective(diffusion, loss or fastest_loss(diffusion.prediction_type, diffusion.learns_variance))
