"""From gradients to new weights and their average, with no host synchronisation, and the schedules of both."""

import math

import torch
from torch import Tensor, nn

from ..config.training import RunConfig
from .muon import create_optimizer

FP16_SCALE = 2.0**14
FP16_GROWTH = 2 ** (1 / 2000)


class Updater:
    """Clips, steps and averages. A step whose gradient is not finite changes no weight and no statistic.

    It trains all of `network`, and keeps the moving average of those parameters that are named in `ema`.
    """

    def __init__(self, network: nn.Module, ema: dict[str, Tensor], config: RunConfig) -> None:
        device = next(network.parameters()).device
        trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        self.named = {name.removeprefix("unet."): parameter for name, parameter in trained.items()}
        self.parameters = list(self.named.values())
        averages = {name: average for name, average in ema.items() if name in self.named}
        self.averages = list(averages.values())
        self.averaged = [self.named[name] for name in averages]
        self.max_norm = config.max_grad_norm or float("inf")
        self.scales_loss = config.precision == "fp16"
        self.loss_scale = torch.tensor(FP16_SCALE if self.scales_loss else 1.0, device=device)
        self.bad_streak = torch.zeros((), device=device)

        self.optimizer = create_optimizer(
            network,
            config.learning_rate,
            betas=(config.adam_beta1, config.adam_beta2),
            eps=config.adam_epsilon,
            weight_decay=config.adam_weight_decay,
            muon=config.optimizer == "muon",
        )
        self.optimizer.is_exact = config.precision == "fp32"

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor, ema_decay: float | Tensor) -> Tensor:
        """Update the weights, and return the gradient's norm before clipping. A CUDA graph passes tensors."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients) / self.loss_scale
        bad = (~norm.isfinite()).float()
        torch._foreach_mul_(gradients, (self.max_norm / (norm + 1e-6)).clamp(max=1) / self.loss_scale)
        for group in self.optimizer.param_groups:
            group["lr"] = group["rate_factor"] * learning_rate
        if bad.device.type not in ("cpu", "mps"):  # there, asking costs little
            self._step_unless(bad, ema_decay)
        elif not bad:
            self.optimizer.step()
            torch._foreach_lerp_(self.averages, self.averaged, 1 - float(ema_decay))  # type: ignore[arg-type]
        self.optimizer.zero_grad()
        self.bad_streak.add_(1).mul_(bad)
        if self.scales_loss:
            self.loss_scale.mul_(torch.where(bad > 0, 0.5, FP16_GROWTH))
        return norm

    def _step_unless(self, bad: Tensor, ema_decay: float | Tensor) -> None:
        """Step unless `bad`. The GPU decides, so the host need not wait for it."""
        self.optimizer.found_inf = bad
        self.optimizer.step()
        kept = torch.where(bad > 0, 1.0, ema_decay)
        torch._foreach_mul_(self.averages, kept)  # type: ignore[arg-type]
        torch._foreach_add_(self.averages, torch._foreach_mul(self.averaged, 1 - kept))  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Tensor]:
        """Return all that a resume needs beside the average, by name."""
        state = {"loss_scale": self.loss_scale, "bad_streak": self.bad_streak}
        for name, parameter in self.named.items():
            state[f"weights/{name}"] = parameter.detach()
            state |= {f"{kind}/{name}": value for kind, value in self.optimizer.state.get(parameter, {}).items()}
        return state

    @torch.no_grad()
    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        if self.scales_loss and tensors["loss_scale"] != 1:
            self.loss_scale.copy_(tensors["loss_scale"])
        self.bad_streak.copy_(tensors["bad_streak"])
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            if name not in self.named:  # a callback's, or of a parameter that is no longer trained
                continue
            if kind == "weights":
                self.named[name].copy_(value)
            else:
                # Fused Adam pairs elements by address, so its state must have the parameter's layout.
                parameter = self.named[name]
                layout = parameter if kind.startswith("exp_avg") else value
                restored = torch.empty_like(layout, device=parameter.device).copy_(value)
                self.optimizer.state[parameter][kind] = restored


# Where `inverse_sqrt` starts to fall, unless warm-up is longer. It never looks at the run's length,
# so a run can be extended as it is.
INVERSE_SQRT_KNEE = 1000
DIFFUSERS_INV_GAMMA, DIFFUSERS_POWER = 1.0, 0.75


def learning_rate_at(config: RunConfig, step: int, progress: float) -> float:
    """Return a step's rate. `progress` is the share of the run's steps or minutes that is spent before it."""
    peak, shape, warmup = config.learning_rate, config.lr_scheduler, config.lr_warmup_steps
    if shape != "constant" and step <= warmup:
        return peak * step / warmup
    if shape.startswith("constant"):
        return peak
    if shape == "inverse_sqrt":
        return peak * min(1.0, math.sqrt(max(INVERSE_SQRT_KNEE, warmup) / step))
    warm = progress * warmup / max(1, step - 1)
    decayed = min(1.0, (progress - warm) / max(1e-12, 1 - warm))
    # As diffusers' script calls them, `polynomial` has power 1 and `cosine_with_restarts` one cycle.
    return peak * ((1 + math.cos(math.pi * decayed)) / 2 if shape.startswith("cosine") else 1 - decayed)


def ema_decay_at(config: RunConfig, step: int) -> float:
    """Return a step's decay: as in diffusers, or of the power-function EMA (Karras et al. 2024), or constant."""
    largest = config.ema_max_decay * config.use_ema
    if config.ema_inv_gamma is not None or config.ema_power is not None:
        power = DIFFUSERS_POWER if config.ema_power is None else config.ema_power
        return min(largest, 1 - (1 + (step - 1) / (config.ema_inv_gamma or DIFFUSERS_INV_GAMMA)) ** -power)
    if config.ema_exponent is not None:
        return min(largest, (1 - 1 / step) ** (config.ema_exponent + 1))
    if config.network == "pretrained" or largest == 1:
        return largest
    # The share of the random first weights is taken out, as in Adam's bias correction.
    return 1 - (1 - largest) / (1 - largest**step)
