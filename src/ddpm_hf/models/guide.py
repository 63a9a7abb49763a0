"""Autoguidance (Karras et al. 2024): sampling is led away from an earlier state of the same network.

The earlier state makes the same errors as the final one, only larger. Going on along the line from its output through
the final one's takes some of those errors away, and costs less variety than classifier-free guidance.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from diffusers import UNet2DModel
from torch import Tensor

from ..runtime.devices import send
from .clusters import Clustered
from .conditioning import UNCONDITIONAL, Conditioning
from .execution import Network

DEFAULT_SCALE = 2.5


@dataclass(eq=False, repr=False)
class Guide:
    """The network's average as it was after `steps`, and how samples use it.

    `unet` stays on the host and never changes, so pipelines may share a guide.
    """

    unet: UNet2DModel
    steps: int
    scale: float = DEFAULT_SCALE  # that samples take by default
    fade: list[int] | None = None  # two timesteps, between which the guidance falls to none
    temperature: float = 1.0  # multiplies the starting noise of guided samples

    def __post_init__(self) -> None:
        self._built: dict[tuple[torch.device, torch.dtype], Network] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        """Copy it without its packed weights and graphs."""
        return Guide, (self.unet, self.steps, self.scale, self.fade, self.temperature)

    def network(self, device: torch.device, dtype: torch.dtype) -> Network:
        if (device, dtype) not in self._built:
            unet = self.unet if device.type == "cpu" else copy.deepcopy(self.unet).to(device)
            self._built = {(device, dtype): Network(unet, dtype)}
        return self._built[device, dtype]


@dataclass(frozen=True)
class Autoguided:
    """Stands in for a `Network`, at up to twice its cost."""

    network: Network | Clustered
    guide: Network  # it has no offsets, so samples are also led towards their cluster
    scale: float
    fade: Sequence[int] | None = None

    @property
    def fingerprint(self) -> str:
        parts = [self.network.fingerprint, self.guide.fingerprint, f"{self.scale:g}", *map(str, self.fade or ())]
        return " ".join(parts)

    def __call__(self, x: Tensor, t: Any, conditioning: Conditioning = UNCONDITIONAL) -> Tensor:
        output = self.network(x, t, conditioning)
        scale: float | Tensor = self.scale
        if self.fade:
            scales = np.interp(torch.as_tensor(t).cpu().reshape(-1, 1, 1, 1), self.fade, [self.scale, 1])
            if (scales == 1).all():
                return output
            scale = send(torch.from_numpy(scales).float(), x.device)
        return apply_guidance(output, self.guide(x, t, conditioning), scale, x.shape[1])


def apply_guidance(output: Tensor, weaker: Tensor, scale: float | Tensor, channels: int) -> Tensor:
    """Extrapolate from `weaker` through `output`, in place. A learned variance, after `channels`, is left alone."""
    output[:, :channels] += (scale - 1) * (output - weaker)[:, :channels]
    return output
