"""From gradients to new weights and their average, with no host synchronisation."""

from typing import Any

import torch
from diffusers import UNet2DModel
from torch import Tensor, nn

from ..runtime.devices import bf16_or_fp32
from .muon import Muon
from .settings import RunSettings

MUON_MOMENTUM = 0.85
# Beside Muon, the few parameters that are left to Adam do best at a higher rate.
ADAM_RATE_BESIDE_MUON = 3
FP16_SCALE = 2.0**14
FP16_GROWTH = 2 ** (1 / 2000)


class Updater:
    """Clips, steps and averages. A step whose gradient is not finite changes no weight and no statistic.

    It trains all of `network`, and averages the part under `network.unet` into `ema`.
    """

    def __init__(self, network: nn.Module, ema: UNet2DModel, settings: RunSettings) -> None:
        device = ema.device
        trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        self.named = {name.removeprefix("unet."): parameter for name, parameter in trained.items()}
        self.parameters = list(self.named.values())
        averages = {name: average for name, average in ema.named_parameters() if name in self.named}
        self.averages = list(averages.values())
        self.averaged = [self.named[name] for name in averages]
        self.max_norm = settings.max_grad_norm or float("inf")
        self.scales_loss = settings.dtype == torch.float16
        self.loss_scale = torch.tensor(FP16_SCALE if self.scales_loss else 1.0, device=device)
        self.bad_streak = torch.zeros((), device=device)

        # Muon suits hidden layers; those that touch pixels, embeddings, norms and biases stay with Adam.
        layers = [name for name, module in network.named_modules() if isinstance(module, nn.Conv2d | nn.Linear)]
        layers = [name.removeprefix("unet.") for name in layers]
        hidden = {f"{name}.weight" for name in layers if not name.endswith(("conv_in", "conv_out"))}
        inner = hidden & self.named.keys() if settings.optimizer == "muon" else set()
        self.optimizers: list[Any] = [
            torch.optim.AdamW(
                [{"params": [parameter for name, parameter in self.named.items() if name not in inner]}],
                betas=(settings.adam_beta1, settings.adam_beta2),
                eps=settings.adam_epsilon,
                weight_decay=settings.adam_weight_decay,
                fused=True,
            )
        ]
        self.rate_factors = (ADAM_RATE_BESIDE_MUON, 1) if inner else (1,)
        if inner:
            matrices = [parameter for name, parameter in self.named.items() if name in inner]
            products = torch.float32 if settings.dtype == torch.float32 else bf16_or_fp32(device)
            self.optimizers.append(Muon(matrices, MUON_MOMENTUM, settings.adam_weight_decay, products))

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor, ema_decay: float | Tensor) -> Tensor:
        """Returns the gradient's norm before clipping. In a CUDA graph, both arguments are tensors."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients) / self.loss_scale
        bad = (~norm.isfinite()).float()
        torch._foreach_mul_(gradients, (self.max_norm / (norm + 1e-6)).clamp(max=1) / self.loss_scale)
        if bad.device.type not in ("cpu", "mps"):  # there, asking costs little
            self._step_unless(bad, learning_rate, ema_decay)
        elif not bad:
            self._step_optimizers(learning_rate)
            torch._foreach_lerp_(self.averages, self.averaged, 1 - float(ema_decay))  # type: ignore[arg-type]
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
            optimizer.param_groups[0]["capturable"] = bad.is_cuda and torch.cuda.is_current_stream_capturing()
        self._step_optimizers(learning_rate)
        kept = torch.where(bad > 0, 1.0, ema_decay)
        torch._foreach_mul_(self.averages, kept)  # type: ignore[arg-type]
        torch._foreach_add_(self.averages, torch._foreach_mul(self.averaged, 1 - kept))  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Tensor]:
        """All that a resume needs beside the average, by name."""
        state = {"loss_scale": self.loss_scale, "bad_streak": self.bad_streak}
        for name, parameter in self.named.items():
            state[f"weights/{name}"] = parameter.detach()
            for optimizer in self.optimizers:
                state |= {f"{kind}/{name}": value for kind, value in optimizer.state.get(parameter, {}).items()}
        return state

    @torch.no_grad()
    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        if self.scales_loss and tensors["loss_scale"] != 1:
            self.loss_scale.copy_(tensors["loss_scale"])
        self.bad_streak.copy_(tensors["bad_streak"])
        owners = {
            parameter: optimizer for optimizer in self.optimizers for parameter in optimizer.param_groups[0]["params"]
        }
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            if name not in self.named:  # not a parameter's, or of one that is no longer trained
                continue
            if kind == "weights":
                self.named[name].copy_(value)
            else:
                # Fused Adam pairs elements by address, so its state must have the parameter's layout.
                parameter = self.named[name]
                layout = parameter if kind.startswith("exp_avg") else value
                restored = torch.empty_like(layout, device=parameter.device).copy_(value)
                owners[parameter].state[parameter][kind] = restored
