"""Training losses and the terms of the variational bound. `training_loss` is algorithm 1 for a loop of one's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from diffusers import SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from .diffusion import Diffusion, Gaussian, Prediction
from .diffusion.process import per_picture
from .errors import InputError, check_choice, flag
from .runtime.devices import send
from .scheduler import DDPMScheduler

LOSSES = ("balanced", "simple", "bound", "hybrid")
# `balanced` draws t in proportion to ᾱ, which weights v's error as L_simple weights ε's. On top come a floor,
# and a bump (height, centre and width in log-SNR) where a picture's overall colour is decided.
BALANCED_FLOOR, COLOUR_BUMP = 0.02, (0.3, -4.0, 1.6)
# The error in v is that in ε over ᾱ. Without a limit, the noisiest timesteps would drown the rest for a network of ε.
# They decide a picture's mean colour, whose error is one value in many and so can take a higher limit.
MAX_EPSILON_WEIGHT, MAX_COLOUR_WEIGHT = 6.0, 50.0


def _bits_per_dim(nats: Tensor) -> Tensor:
    return nats.flatten(1).mean(1) / math.log(2)


def prior_term(diffusion: Diffusion, x0: Tensor) -> Tensor:
    """Return L_T = KL(q(x_T | x_0) ‖ N(0, I)) (eq. 5), in bits/dim."""
    zero = x0.new_zeros(())
    return _bits_per_dim(diffusion.q_marginal(x0, len(diffusion) - 1).kl(Gaussian(zero, zero)))


def bound_term(diffusion: Diffusion, prediction: Prediction, x0: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
    """Return the KL term L_{t-1} of eq. 5, or at index 0 the decoder's L_0 (eq. 13), in bits/dim."""
    p = diffusion.p_transition(prediction, x_t, t, t - 1)
    kl = diffusion.q_posterior(x0, x_t, t, t - 1).kl(p)
    return _bits_per_dim(torch.where(per_picture(t == 0, x0).bool(), -p.log_bin_mass(x0), kl))


def bound_weight(diffusion: Diffusion, t: Tensor) -> Tensor:
    """Return w such that L_{t-1} = w · MSE(network output, its target) + constant, in bits/dim (eq. 8 and 12)."""
    mean_per_output = diffusion.posterior_weights(t, t - 1)[0] / diffusion.output_weights(t)[0]
    return mean_per_output**2 / (2 * diffusion.fixed_variance(t, t - 1) * math.log(2))


def output_error(diffusion: Diffusion, output: Tensor, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """Return the mean squared error of the network's output against what it is meant to predict."""
    target = diffusion.ideal_output(x0, t, noise)
    return (output[:, : x0.shape[1]] - target).square().flatten(1).mean(1)


def error_ratio(diffusion: Diffusion, t: Tensor, prediction_type: str) -> Tensor:
    """Return the factor that turns `output_error` into the error of the same estimate stated as `prediction_type`."""
    other = Diffusion(diffusion.betas, prediction_type)
    return (other.output_weights(t)[0] / diffusion.output_weights(t)[0]) ** 2


def stable_target(
    diffusion: Diffusion, x0: Tensor, x_t: Tensor, noise: Tensor, t: Tensor, references: Tensor, eligible: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Replace (x_0, ε) by their mean given x_t over x_0 and independent `references` (Xu et al. 2023).

    The target's expectation is unchanged. At high noise, where many pictures explain x_t about equally well,
    most of its variance goes, so the network can learn overall colour without drowning the rest in noise.
    `eligible` is (B, references), for class-conditional training.
    """
    own, noisy, references = x0.flatten(1), x_t.flatten(1), references.flatten(1)
    signal, spread = (per_picture(scale, own) for scale in diffusion.scales(t))
    # log q(x_t | picture), less what all pictures share.
    agreement = torch.cat([torch.linalg.vecdot(noisy, own)[:, None], noisy @ references.T], dim=1)
    energy = torch.cat([own.square().sum(1, keepdim=True), references.norm(dim=1).square().expand(len(own), -1)], dim=1)
    logits = signal * (agreement - signal * energy / 2) / spread**2
    if eligible is not None:
        logits[:, 1:].masked_fill_(~eligible, -math.inf)
    # Denormal weights would slow a CPU's product a hundredfold.
    weights = torch.threshold(logits.softmax(1)[:, 1:], 1e-8, 0.0)
    shift = weights @ references - weights.sum(1, keepdim=True) * own
    return x0 + shift.view_as(x0), noise - (signal / spread * shift).view_as(noise)


def plain_loss(diffusion: Diffusion) -> str:
    """Name the loss that the papers train such a network with."""
    return "bound" if diffusion.prediction_type == "mu" else "hybrid" if diffusion.learns_variance else "simple"


def fastest_loss(diffusion: Diffusion) -> str:
    """Name the loss with which such a network learns soonest."""
    return "balanced" if diffusion.prediction_type in ("v_prediction", "epsilon") else plain_loss(diffusion)


@dataclass(frozen=True)
class Objective:
    """A loss, and the distribution of timesteps that it is averaged over.

    `simple` is eq. 14: plain MSE at uniform t. `bound` is L (eq. 5). `hybrid` is L_simple + L/1000 with the
    bound training only the variance (Nichol and Dhariwal 2021, eq. 16). `balanced` is the error in v, with
    timesteps drawn mostly where pictures take shape; a learned variance trains beside it as in `hybrid`.
    """

    diffusion: Diffusion
    loss: str = "simple"

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, LOSSES)
        asked = flag("loss", self.loss)
        if self.loss == "hybrid" and not self.diffusion.learns_variance:
            raise InputError(f"{asked} trains a variance: add {flag('variance_type', 'learned_range')}")
        if self.loss == "simple" and self.diffusion.learns_variance:
            raise InputError(f"{asked} would leave the learned variance untrained: use {flag('loss', 'hybrid')}")

    @cached_property
    def _cumulative(self) -> Tensor:
        t, (height, centre, width) = torch.arange(len(self.diffusion)), COLOUR_BUMP
        bump = height * torch.exp(-0.5 * ((self.diffusion.snr(t).log() - centre) / width) ** 2)
        density = self.diffusion.alpha_bar(t) + BALANCED_FLOOR + bump
        return density.cumsum(0) / density.sum()

    def timesteps(self, count: int, generator: torch.Generator | None) -> Tensor:
        if self.loss != "balanced":
            return torch.randint(len(self.diffusion), (count,), generator=generator)
        # Stratified: evenly spaced quantiles under one random shift.
        quantiles = (torch.arange(count) + torch.rand((), generator=generator, dtype=torch.float64)) / count
        return torch.searchsorted(self._cumulative, quantiles).clamp(max=len(self.diffusion) - 1)

    def denoising_loss(
        self,
        network: Callable[[Tensor, Tensor], Tensor],
        x0: Tensor,
        t: Tensor,
        noise: Tensor,
        references: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Noise each picture, and measure how well `network(x_t, t)` undoes that (algorithm 1).

        `references` are the last two arguments of `stable_target`.
        """
        x_t = self.diffusion.q_sample(x0, t, noise)
        output = network(x_t, send(t, x_t.device))
        if references:
            x0, noise = stable_target(self.diffusion, x0, x_t, noise, t, *references)
        return self(output, x0, x_t, noise, t).mean()

    def __call__(self, output: Tensor, x0: Tensor, x_t: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        diffusion = self.diffusion
        if self.loss == "bound":
            return len(diffusion) * bound_term(diffusion, diffusion.predict(output, x_t, t), x0, x_t, t)
        loss = output_error(diffusion, output, x0, noise, t)
        if self.loss == "balanced":
            weight = per_picture(error_ratio(diffusion, t, "v_prediction"), loss)
            if diffusion.prediction_type == "epsilon":
                of_colour = (output[:, : x0.shape[1]] - noise).mean((2, 3)).square().mean(1)
                of_rest = loss - of_colour
                loss = of_colour * weight.clamp(max=MAX_COLOUR_WEIGHT) + of_rest * weight.clamp(max=MAX_EPSILON_WEIGHT)
            else:
                loss = loss * weight
        elif diffusion.prediction_type == "sample":
            # As diffusers' script does: x_0's error weighted by the SNR is ε's.
            loss = loss * per_picture(error_ratio(diffusion, t, "epsilon"), loss)
        if diffusion.learns_variance:
            prediction = diffusion.predict(output, x_t, t)
            frozen_mean = prediction._replace(x0=prediction.x0.detach())
            loss = loss + len(diffusion) / 1000 * bound_term(diffusion, frozen_mean, x0, x_t, t)
        return loss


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
    return Objective(diffusion, loss or fastest_loss(diffusion))
