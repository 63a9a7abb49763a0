"""The forward process q and the reverse process p."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError, check_choice
from ..runtime.devices import send
from .gaussians import Gaussian

Timestep = int | Tensor  # one for the batch, or one for each picture

PREDICTION_TYPES = ("epsilon", "sample", "v_prediction", "mu")
VARIANCE_TYPES = ("fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log", "learned", "learned_range")
MIN_VARIANCE = 1e-20


class Prediction(NamedTuple):
    """A network output, whatever it predicts, as an estimate of the clean picture."""

    x0: Tensor
    variance: Tensor | None = None  # the raw extra channels of a learned-variance network


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def per_picture(coefficient: Tensor, like: Tensor) -> Tensor:
    """Shape float64 coefficients, () or (B,), to multiply `like` in at least float32."""
    coefficient = coefficient.to(torch.promote_types(like.dtype, torch.float32))
    return send(coefficient.reshape(-1, *[1] * (like.ndim - 1)), like.device)


def mix(a: Tensor, x: Tensor, b: Tensor, y: Tensor) -> Tensor:
    return per_picture(a, x) * x + per_picture(b, y) * y


@dataclass(frozen=True, eq=False)
class Diffusion:
    """A noise schedule and the meaning of a network's output. Tables are float64, and lie where `betas` does."""

    betas: Tensor
    prediction_type: str = "epsilon"
    variance_type: str = "fixed_small"
    clip_range: float | None = 1.0
    threshold: tuple[float, float] | None = None  # Imagen's dynamic threshold: quantile, largest value

    def __post_init__(self) -> None:
        check_choice("prediction_type", self.prediction_type, PREDICTION_TYPES)
        check_choice("variance_type", self.variance_type, VARIANCE_TYPES)

    def __len__(self) -> int:
        return len(self.betas)

    @property
    def learns_variance(self) -> bool:
        return self.variance_type.startswith("learned")

    def to(self, device: torch.device) -> "Diffusion":
        """Move the tables to a device, for a CUDA graph, which cannot wait for coefficients from the host."""
        return replace(self, betas=self.betas.to(device))

    def with_small_variance(self) -> "Diffusion":
        return self if self.learns_variance else replace(self, variance_type="fixed_small")

    @cached_property
    def _alpha_bar(self) -> Tensor:
        # The appended 1 is what index -1, the clean picture, finds.
        return torch.cat([torch.cumprod(1 - self.betas, 0), self.betas.new_ones(1)])

    def alpha_bar(self, t: Timestep) -> Tensor:
        return self._alpha_bar[t if isinstance(t, int) else torch.as_tensor(t).to(self.betas.device).long()]

    def scales(self, t: Timestep) -> tuple[Tensor, Tensor]:
        """Return how much of x_t is signal, √ᾱ_t, and how much is noise, √(1 - ᾱ_t)."""
        alpha_bar = self.alpha_bar(t)
        return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()

    def snr(self, t: Timestep) -> Tensor:
        alpha_bar = self.alpha_bar(t)
        return alpha_bar / (1 - alpha_bar)

    def timestep_at(self, snr: Tensor) -> Tensor:
        """Return the first timestep whose signal-to-noise ratio is no higher, or else the last."""
        return torch.searchsorted(-self.snr(torch.arange(len(self))), -snr).clamp(max=len(self) - 1)

    def beta(self, t: Timestep, t_prev: Timestep) -> Tensor:
        """Return the variance of q(x_t | x_prev), which is β_t when the steps are neighbours."""
        return 1 - self.alpha_bar(t) / self.alpha_bar(t_prev)

    def q_sample(self, x: Tensor, t: Timestep, noise: Tensor, t_from: Timestep = -1) -> Tensor:
        """Noise x from level `t_from` (clean by default) up to level t (eq. 2 and 4)."""
        kept = self.alpha_bar(t) / self.alpha_bar(t_from)
        return mix(kept.sqrt(), x, (1 - kept).sqrt(), noise)

    def q_marginal(self, x0: Tensor, t: Timestep) -> Gaussian:
        """Return q(x_t | x_0) (eq. 4)."""
        signal, noise = self.scales(t)
        return Gaussian(per_picture(signal, x0) * x0, per_picture(2 * noise.log(), x0))

    def posterior_weights(self, t: Timestep, t_prev: Timestep) -> tuple[Tensor, Tensor]:
        """Return the weights of x_0 and of x_t in the posterior mean (eq. 7)."""
        now, before, beta = self.alpha_bar(t), self.alpha_bar(t_prev), self.beta(t, t_prev)
        return before.sqrt() * beta / (1 - now), (1 - beta).sqrt() * (1 - before) / (1 - now)

    def variance_bounds(self, t: Timestep, t_prev: Timestep) -> tuple[Tensor, Tensor]:
        """Return β̃ and β (eq. 7, section 3.2). Into the clean picture β̃ is 0, so the decoder borrows β̃_2."""

        def beta_tilde(t: Timestep, t_prev: Timestep) -> Tensor:
            return self.beta(t, t_prev) * (1 - self.alpha_bar(t_prev)) / (1 - self.alpha_bar(t))

        small = beta_tilde(t, t_prev)
        small = torch.where(small > 0, small, beta_tilde(min(1, len(self) - 1), 0))
        return small.clamp(min=MIN_VARIANCE), self.beta(t, t_prev).clamp(min=MIN_VARIANCE)

    def fixed_variance(self, t: Timestep, t_prev: Timestep) -> Tensor:
        """Return σ_t² of section 3.2. The decoder has β̃_2 under either choice, as in the authors' code."""
        small, large = self.variance_bounds(t, t_prev)
        if not self.variance_type.startswith("fixed_large"):
            return small
        return torch.where(torch.as_tensor(t_prev).to(small.device) < 0, small, large)

    def q_posterior(self, x0: Tensor, x_t: Tensor, t: Timestep, t_prev: Timestep) -> Gaussian:
        """Return q(x_prev | x_t, x_0) (eq. 6)."""
        of_x0, of_x_t = self.posterior_weights(t, t_prev)
        small, _ = self.variance_bounds(t, t_prev)
        return Gaussian(mix(of_x0, x0, of_x_t, x_t), per_picture(small.log(), x_t))

    def p_transition(self, prediction: Prediction, x_t: Tensor, t: Timestep, t_prev: Timestep) -> Gaussian:
        """Return p(x_prev | x_t), the posterior around the predicted picture (eq. 1 and 11)."""
        mean = self.q_posterior(prediction.x0, x_t, t, t_prev).mean
        if prediction.variance is None:
            return Gaussian(mean, per_picture(self.fixed_variance(t, t_prev).log(), x_t))
        if self.variance_type == "learned":
            return Gaussian(mean, prediction.variance.clamp(min=MIN_VARIANCE).log())
        # Nichol and Dhariwal 2021, eq. 15.
        small, large = (per_picture(bound.log(), x_t) for bound in self.variance_bounds(t, t_prev))
        return Gaussian(mean, small + (prediction.variance + 1) / 2 * (large - small))

    def p_sample(self, prediction: Prediction, x_t: Tensor, t: Timestep, t_prev: Timestep, noise: Tensor) -> Tensor:
        """Take one step of algorithm 2. The step into the clean picture adds no noise."""
        noisy = per_picture(torch.as_tensor(t_prev) >= 0, x_t)
        return self.p_transition(prediction, x_t, t, t_prev).sample(noisy * noise)

    def ddim_weights(self, t: Timestep, t_prev: Timestep) -> tuple[Tensor, Tensor]:
        """Return the weights of x_0 and of x_t in a deterministic step (Song et al. 2021, eq. 12 with σ = 0)."""
        (signal, noise), (next_signal, next_noise) = self.scales(t), self.scales(t_prev)
        return next_signal - signal * next_noise / noise, next_noise / noise

    def ddim_step(self, x0: Tensor, x_t: Tensor, t: Timestep, t_prev: Timestep) -> Tensor:
        of_x0, of_x_t = self.ddim_weights(t, t_prev)
        return mix(of_x0, x0, of_x_t, x_t)

    def output_weights(self, t: Timestep) -> tuple[Tensor, Tensor]:
        """Return (a, b) such that the ideal network output is a x_0 + b x_t."""
        signal, noise = self.scales(t)
        if self.prediction_type == "epsilon":  # eq. 15, solved for ε
            return -signal / noise, 1 / noise
        if self.prediction_type == "v_prediction":
            return -1 / noise, signal / noise
        if self.prediction_type == "mu":
            return self.posterior_weights(t, t - 1)
        return torch.ones_like(signal), torch.zeros_like(signal)

    def ideal_output(self, x0: Tensor, t: Timestep, noise: Tensor) -> Tensor:
        """Return the training target, from x_0 and ε. Going through x_t would cancel digits at small t."""
        (of_x0, of_x_t), (signal_scale, noise_scale) = self.output_weights(t), self.scales(t)
        return mix(of_x0 + of_x_t * signal_scale, x0, of_x_t * noise_scale, noise)

    def velocity(self, x0: Tensor, t: Timestep, noise: Tensor) -> Tensor:
        """Return v = √ᾱ ε - √(1 - ᾱ) x_0 (Salimans and Ho 2022)."""
        return replace(self, prediction_type="v_prediction").ideal_output(x0, t, noise)

    def predict(self, output: Tensor, x_t: Tensor, t: Timestep) -> Prediction:
        """Read a network output as x̂_0 (eq. 15), unclipped."""
        output, variance = widen(output), None
        if self.learns_variance and output.shape[1] == 2 * x_t.shape[1]:
            output, variance = output.chunk(2, dim=1)
        if output.shape != x_t.shape or self.learns_variance != (variance is not None):
            raise InputError(
                f"model_output does not fit a sample of shape {tuple(x_t.shape)}: variance_type "
                f"{self.variance_type!r} needs {'twice' if self.learns_variance else 'exactly'} its channels"
            )
        of_x0, of_x_t = self.output_weights(t)
        # At zero SNR an ε output says nothing about x_0, and the estimate is the prior's mean, 0.
        inverse = torch.where(of_x0 == 0, 0.0, 1 / of_x0)
        return Prediction(mix(inverse, output, -inverse * of_x_t, x_t), variance)

    def clip(self, prediction: Prediction) -> Prediction:
        """Keep x̂_0 in the range of pictures, as sampling and the bound do and training does not."""
        x0 = prediction.x0
        if self.threshold is not None:
            quantile, largest = self.threshold
            limit = per_picture(x0.flatten(1).abs().quantile(quantile, dim=1).clamp(1, largest), x0)
            x0 = x0.clamp(-limit, limit) / limit
        elif self.clip_range is not None:
            x0 = x0.clamp(-self.clip_range, self.clip_range)
        return prediction._replace(x0=x0)
