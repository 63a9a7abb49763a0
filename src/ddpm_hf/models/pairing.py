"""Conditioning on another picture. It joins x_t as more input channels, as in SR3 (Saharia et al. 2021)."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from torch import Tensor

from ..runtime.choices import LUMA
from ..runtime.devices import send
from .notes import read_note, write_note

GIVEN = "given"
REDUCTIONS = {"downscale2": 2, "downscale4": 4}


@dataclass(frozen=True)
class Pairing:
    kind: str  # GIVEN, or how the condition is made from the target: "grey" or one of REDUCTIONS
    channels: int
    can_be_dropped: bool  # whether the network has also trained with zeros in its place, which guidance needs
    ranges: dict[str, Any] = field(default_factory=dict)  # the condition files' black and white

    @classmethod
    def of(cls, unet: UNet2DModel) -> Self | None:
        note = read_note(unet, "pairing")
        return cls(**note) if note else None

    def record(self, unet: UNet2DModel) -> None:
        write_note(unet, "pairing", asdict(self))

    def shape(self, size: tuple[int, int]) -> tuple[int, int, int]:
        """(C, H, W) of a condition for a target of `size`."""
        reduction = REDUCTIONS.get(self.kind, 1)
        return self.channels, size[0] // reduction, size[1] // reduction

    def derive(self, targets: Tensor) -> Tensor:
        """The conditions of (B, C, H, W) in [-1, 1], each of `shape`."""
        if self.kind == "grey":
            return sum(weight * targets[:, index : index + 1] for index, weight in enumerate(LUMA))  # type: ignore[return-value]
        return resized(targets, self.shape((targets.shape[2], targets.shape[3]))[1:])


def resized(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """Bicubic with antialiasing, as Pillow does it. As two matrix products, it runs on every device."""
    if x.shape[2:] == size:
        return x
    rows, columns = (send(_resampling(old, new), x.device) for old, new in zip(x.shape[2:], size))
    return rows.T @ x @ columns


def _resampling(old: int, new: int) -> Tensor:
    return F.interpolate(torch.eye(old)[None, None], (old, new), mode="bicubic", antialias=True)[0, 0]


def with_pairing(unet: UNet2DModel, pairing: Pairing) -> UNet2DModel:
    """A copy that also takes a condition, and ignores it until it has trained."""
    copy = UNet2DModel.from_config(unet.config, in_channels=unet.config.in_channels + pairing.channels)
    wider = F.pad(unet.conv_in.weight.detach(), (0, 0, 0, 0, 0, pairing.channels))
    copy.load_state_dict(unet.state_dict() | {"conv_in.weight": wider})
    pairing.record(copy)
    return copy
