"""From gradients to new weights and their average, with no host synchronisation."""

from typing import Any

import torch
from diffusers import UNet2DModel
from torch import Tensor, nn

from ..execution import compute_dtype
from .muon import Muon
from .settings import RunSettings

MUON_MOMENTUM = 0.85
# Beside Muon, the few parameters that are left to Adam do best at a higher rate.
ADAM_RATE_BESIDE_MUON = 3
FP16_SCALE, FP16_GROWTH = 2.0**14, 2 ** (1 / 2000)


class Updater:
    """Clips, steps and averages. A step whose gradient is not finite changes no weight and no statistic."""

    def __init__(self, unet: UNet2DModel, ema: UNet2DModel, settings: RunSettings, dtype: torch.dtype) -> None:
        self.named = {name: parameter for name, parameter in unet.named_parameters() if parameter.requires_grad}
        self.parameters = list(self.named.values())
        self.averages = [ema.get_parameter(name) for name in self.named]
        self.max_norm = settings.max_grad_norm or float("inf")
        self.scales_loss = dtype == torch.float16
        self.loss_scale = torch.tensor(FP16_SCALE if self.scales_loss else 1.0, device=unet.device)
        self.bad_streak = torch.zeros((), device=unet.device)

        # Muon suits hidden layers; those that touch pixels, embeddings, norms and biases stay with Adam.
        inner = {
            f"{name}.weight"
            for name, module in unet.named_modules()
            if settings.optimizer == "muon"
            and isinstance(module, nn.Conv2d | nn.Linear)
            and name not in ("conv_in", "conv_out")
        }
        self.optimizers: list[Any] = [
            torch.optim.AdamW(
                [parameter for name, parameter in self.named.items() if name not in inner],
                betas=(settings.adam_beta1, settings.adam_beta2),
                eps=settings.adam_epsilon,
                weight_decay=settings.adam_weight_decay,
                fused=True,
            )
        ]
        self.rate_factors = (ADAM_RATE_BESIDE_MUON, 1) if inner else (1,)
        if inner:
            matrices = [parameter for name, parameter in self.named.items() if name in inner]
            products = compute_dtype("auto", unet.device) if dtype != torch.float32 else dtype
            self.optimizers.append(Muon(matrices, MUON_MOMENTUM, settings.adam_weight_decay, products))

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor, ema_decay: float | Tensor) -> Tensor:
        """Returns the gradient's norm before clipping. In a CUDA graph, both arguments are tensors."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients) / self.loss_scale
        bad = (~norm.isfinite()).float()
        torch._foreach_mul_(gradients, (self.max_norm / (norm + 1e-6)).clamp(max=1) / self.loss_scale)
        if bad.is_cuda:
            self._step_unless(bad, learning_rate, ema_decay)
        elif not bad:
            self._step_optimizers(learning_rate)
            torch._foreach_lerp_(self.averages, self.parameters, 1 - float(ema_decay))  # type: ignore[arg-type]
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.bad_streak.add_(1).mul_(bad)
        if self.scales_loss:
            self.loss_scale.mul_(torch.where(bad > 0, 0.5, FP16_GROWTH))
        return norm

    def _step_optimizers(self, learning_rate: float | Tensor) -> None:
        for optimizer, factor in zip(self.optimizers, self.rate_factors):
            optimizer.param_groups[0]["lr"] = factor * learning_rate
            optimizer.step()

    def _step_unless(self, bad: Tensor, learning_rate: float | Tensor, ema_decay: float | Tensor) -> None:
        """The GPU decides whether to skip, so the host need not wait for it."""
        for optimizer in self.optimizers:
            optimizer.found_inf = bad
            # Fused Adam computes the same either way, but complains unless this says where it is running.
            optimizer.param_groups[0]["capturable"] = torch.cuda.is_current_stream_capturing()
        self._step_optimizers(learning_rate)
        kept = torch.where(bad > 0, 1.0, ema_decay)
        torch._foreach_mul_(self.averages, kept)  # type: ignore[arg-type]
        torch._foreach_add_(self.averages, torch._foreach_mul(self.parameters, 1 - kept))  # type: ignore[arg-type]

    def tensors(self) -> dict[str, Tensor]:
        """All that a resume needs beside the average, by name."""
        state = {"loss_scale": self.loss_scale, "bad_streak": self.bad_streak}
        for name, parameter in self.named.items():
            state[f"weights/{name}"] = parameter.detach()
            for optimizer in self.optimizers:
                state |= {f"{kind}/{name}": value for kind, value in optimizer.state.get(parameter, {}).items()}
        return state

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor]) -> None:
        if self.scales_loss and tensors["loss_scale"] != 1:
            self.loss_scale.copy_(tensors["loss_scale"])
        self.bad_streak.copy_(tensors["bad_streak"])
        owners = {
            parameter: optimizer for optimizer in self.optimizers for parameter in optimizer.param_groups[0]["params"]
        }
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            if kind == "weights":
                self.named[name].copy_(value)
            elif name:
                # Fused Adam pairs elements by address, so its state must have the parameter's layout.
                parameter = self.named[name]
                layout = parameter if kind.startswith("exp_avg") else value
                owners[parameter].state[parameter][kind] = torch.empty_like(layout, device=parameter.device).copy_(
                    value
                )
