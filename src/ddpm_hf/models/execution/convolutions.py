"""Convolutions on channels-last tensors, each the exact equal of a stock layer, and the choice among them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from .hardware import has_matrix_units
from .mode import Mode
from .packed import PackedConv, RowWinograd, packed_upsampling

# Winograd's mixing passes cost more than they save below these multiply-adds in a call, or these channels.
WINOGRAD_MIN_WORK = 5e8
WINOGRAD_MIN_CHANNELS = 128


class Layer(Protocol):
    def __call__(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        """The convolution of x, added to `plus`."""


class Conv:
    def __init__(self, module: nn.Conv2d, mode: Mode) -> None:
        self.weight, self.bias = mode.cast(module.weight, module.bias)
        self.stride, self.padding = module.stride, module.padding

    def __call__(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        y = F.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        return y if plus is None else y.add_(plus)


class FusedConv:
    """cuDNN's convolution, and then its bias and `plus` in one pass. A bias of None is left to a later layer."""

    def __init__(self, weight: Tensor, bias: Tensor | None, mode: Mode, convolve: Callable[..., Tensor]) -> None:
        self.weight, _ = mode.cast(weight, None)
        self.bias = None if bias is None else bias.float()
        self.convolve = convolve

    @classmethod
    def of(cls, module: nn.Conv2d, bias: Tensor | None, mode: Mode) -> "FusedConv":
        return cls(module.weight, bias, mode, partial(F.conv2d, stride=module.stride, padding=module.padding))

    def __call__(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        from .fused import AddBias

        y = self.convolve(x, self.weight)
        return y if self.bias is None else AddBias.apply(y, self.bias, plus)


def convolution(module: nn.Conv2d, mode: Mode) -> Layer:
    """The cheapest form of `module`."""
    if mode.fused:
        return FusedConv.of(module, module.bias, mode)
    if _suits_winograd(module, mode):
        return RowWinograd(module, mode)
    if mode.packed:
        return PackedConv(module.weight, module.bias, mode, module.stride, module.padding)
    return Conv(module, mode)


def upsampling_convolution(module: nn.Conv2d, mode: Mode) -> Callable[[Tensor], Tensor]:
    """Nearest 2x upsampling and then `module`; `mode` has the size before it."""
    # Each input pixel stands for a 2x2 block, so this is a 4x4 transposed convolution whose taps are the sums of
    # the kernel's 2x2 windows: 4/9 of the work.
    taps = F.pad(module.weight.float().flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    taps = taps[:, :, 1:] + taps[:, :, :-1]
    taps = taps[..., 1:] + taps[..., :-1]
    convolve = partial(F.conv_transpose2d, stride=2, padding=1)
    if mode.fused:
        return FusedConv(taps, module.bias, mode, convolve)
    taps, bias = mode.cast(taps, module.bias)
    if mode.packed:
        return packed_upsampling(taps, bias, mode)
    return partial(convolve, weight=taps, bias=bias)


def _suits_winograd(module: nn.Conv2d, mode: Mode) -> bool:
    return (
        mode.size is not None
        and (module.kernel_size, module.stride) == ((3, 3), (1, 1))
        and not has_matrix_units(mode.dtype)
        and mode.size[1] % 2 == mode.size[2] % 2 == 0
        and math.prod(mode.size) * module.weight.numel() >= WINOGRAD_MIN_WORK
        and 2 / (1 / module.in_channels + 1 / module.out_channels) >= WINOGRAD_MIN_CHANNELS
    )
