"""Conditioning on another picture. It joins x_t as more input channels, as in SR3 (Saharia et al. 2021)."""

__lazy_modules__ = ["diffusers"]  # it takes seconds to import, and `inspect` does without

import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from torch import Tensor

from ..config.options import LUMA
from ..errors import InputError
from ..runtime.devices import send
from .conditioning import Conditioning, Kind

GIVEN = "given"
REDUCTIONS = {"downscale2": 2, "downscale4": 4}
HALVES = {"left": "right", "right": "left"}  # the condition's half of each picture, and the target's
UPSCALING_STEPS = 2


@dataclasses.dataclass(frozen=True)
class Pairing(Kind):
    """What kind of picture a paired model takes as its condition."""

    kind: str  # GIVEN, or one of HALVES, or how the condition is made from the target: "grey" or one of REDUCTIONS
    channels: int
    can_be_dropped: bool  # whether the network has also trained with zeros in its place, which guidance needs
    ranges: dict[str, Any] = dataclasses.field(default_factory=dict)  # the condition files' black and white
    map: str | None = None  # "ids" or "colours", if conditions are maps of classes
    reduction: int | None = None  # how many times smaller given conditions are
    # An upscaler that is trained from the start sees crops from a window of each photograph, at its own scale. It
    # models the difference from the bicubic enlargement, times `gain`, and has no attention, so it takes any size.
    window: int | None = None
    gain: float | None = None

    field = "image"
    argument = "condition_image"

    @property
    def factor(self) -> int:
        """How many times larger a result is than its condition."""
        return self.reduction or REDUCTIONS.get(self.kind, 1)

    @property
    def upscales(self) -> bool:
        """Whether the model draws the difference from a bicubic enlargement, and so takes conditions of any size."""
        return bool(self.gain)

    def prepare(self, pictures: Tensor, given: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return what is diffused for some pictures, and their conditions at the same size."""
        image = resized(self.derive(pictures) if given is None else send(given, pictures.device), pictures.shape[2:])
        return self.to_sample(pictures, image), image

    def to_sample(self, pictures: Tensor, image: Any) -> Tensor:
        return (pictures - image) * self.gain if self.gain else pictures

    def to_pictures(self, samples: Tensor, image: Any) -> Tensor:
        return image + samples / self.gain if self.gain else samples

    def for_training(self, x0: Tensor, given: Tensor, is_dropped: Tensor) -> Tensor:
        """Blank the dropped ones among the conditions that `prepare` gave."""
        return given.masked_fill(send(is_dropped, x0.device).view(-1, 1, 1, 1), 0)

    def for_sampling(self, given: Tensor, count: int, size: tuple[int, int], told: Conditioning) -> Tensor:
        """Enlarge conditions (B, C, H, W) in [0, 1] to their results' size. A single one serves all the pictures."""
        if len(given) not in (1, count):
            raise InputError(f"got {len(given)} condition_image for {count} pictures")
        enlarged = resized(given.float() * 2 - 1, tuple(side * self.factor for side in given.shape[2:]))
        return enlarged.expand(count, -1, -1, -1)

    def dropped(self, value: Tensor) -> Tensor | None:
        return torch.zeros_like(value) if self.can_be_dropped else None

    def shape(self, size: tuple[int, int]) -> tuple[int, int, int]:
        """Return (C, H, W) of a condition for a target of `size`."""
        return self.channels, size[0] // self.factor, size[1] // self.factor

    def derive(self, targets: Tensor) -> Tensor:
        """Make the conditions of (B, C, H, W) in [-1, 1], each of `shape`."""
        if self.kind == "grey":
            return luma(targets)
        return resized(targets, self.shape((targets.shape[2], targets.shape[3]))[1:])


def side_step(factor: int, levels: int) -> int:
    """Return what a condition's sides must be multiples of, if it is enlarged for a network of so many levels."""
    return math.lcm(factor, 2 ** (levels - 1)) // factor


def luma(x: Tensor) -> Tensor:
    """Return the brightness (B, 1, H, W) of colour pictures."""
    return sum(weight * x[:, index : index + 1] for index, weight in enumerate(LUMA))  # type: ignore[return-value]


def resized(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize with antialiased bicubic filtering, as Pillow does it. As two matrix products, it runs on every device."""
    if x.shape[2:] == size:
        return x
    rows, columns = (send(_resampling(old, new), x.device) for old, new in zip(x.shape[2:], size))
    return rows.T @ x @ columns


def _resampling(old: int, new: int) -> Tensor:
    return F.interpolate(torch.eye(old)[None, None], (old, new), mode="bicubic", antialias=True)[0, 0]


def with_pairing(unet: UNet2DModel, pairing: Pairing) -> UNet2DModel:
    """Return a copy that also takes a condition, and ignores it until it has trained."""
    copy = UNet2DModel.from_config(unet.config, in_channels=unet.config.in_channels + pairing.channels)
    wider = F.pad(unet.conv_in.weight.detach(), (0, 0, 0, 0, 0, pairing.channels))
    copy.load_state_dict(unet.state_dict() | {"conv_in.weight": wider})
    return copy
