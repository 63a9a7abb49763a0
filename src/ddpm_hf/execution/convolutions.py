"""Convolutions on channels-last tensors, each the exact equal of a stock layer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .mode import Mode

Layer = Callable[[Tensor], Tensor]
ONE = (1, 1)
# Multiply-adds in one call below which Winograd's extra passes cost more than they save.
WINOGRAD_MIN_WORK = 1e9
WINOGRAD_MIN_CHANNELS = 128


def convolution(module: nn.Conv2d, mode: Mode, level: int) -> Layer:
    """The cheapest form of `module` for a layer that runs after `level` halvings of the picture."""
    work = mode.pixels / 4**level * module.weight.numel()
    is_wide = min(module.in_channels, module.out_channels) >= WINOGRAD_MIN_CHANNELS
    is_3x3 = module.kernel_size == (3, 3) and module.stride == ONE
    if mode.packed and is_3x3 and is_wide and work >= WINOGRAD_MIN_WORK:
        return Winograd(module, mode)
    return Conv(module.weight, module.bias, mode, module.stride, module.padding)


class Conv:
    def __init__(self, weight: Tensor, bias: Tensor | None, mode: Mode, stride: tuple, padding: tuple | str) -> None:
        self.stride, self.padding, self.packed = stride, padding, mode.packed
        self.weight = weight.to(mode.dtype, memory_format=torch.channels_last)
        self.bias = None if bias is None else bias.to(mode.dtype)
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, padding, stride, ONE, 1)

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed:
            return torch.ops.mkldnn._convolution_pointwise(
                x, self.weight, self.bias, self.padding, self.stride, ONE, 1, "none", [], ""
            )
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding)


class Winograd:
    """A 3x3 convolution by F(2, 3) down the rows (Lavin and Gray 2016): 2/3 of the multiplications."""

    def __init__(self, module: nn.Conv2d, mode: Mode) -> None:
        top, middle, bottom = module.weight.float().split(1, dim=2)
        rows = (top, (top + middle + bottom) / 2, (top - middle + bottom) / 2, bottom)
        biases = (None, module.bias, None, None)  # the second product enters both output rows
        self.products = [Conv(row, bias, mode, ONE, (0, 1)) for row, bias in zip(rows, biases)]

    def __call__(self, x: Tensor) -> Tensor:
        height = x.shape[2]
        if height % 2:
            return self(F.pad(x, (0, 0, 0, 1)))[:, :, :height].contiguous(memory_format=torch.channels_last)
        even, odd = x[:, :, 0::2], x[:, :, 1::2]
        rows = torch.empty_like(even, memory_format=torch.channels_last)
        torch.neg(odd[:, :, :1], out=rows[:, :, :1])
        torch.sub(odd[:, :, :-1], odd[:, :, 1:], out=rows[:, :, 1:])
        above = self.products[0](rows)
        total = self.products[1](torch.add(even, odd, out=rows))
        difference = self.products[2](torch.sub(odd, even, out=rows))
        torch.sub(even[:, :, 1:], even[:, :, :-1], out=rows[:, :, :-1])
        torch.neg(even[:, :, -1:], out=rows[:, :, -1:])
        below = self.products[3](rows)

        shape = (*total.shape[:2], *x.shape[2:])
        y = torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last)
        torch.add(above.add_(difference), total, out=y[:, :, 0::2])
        torch.add(below.sub_(difference), total, out=y[:, :, 1::2])
        return y


class UpsampleConv:
    """Nearest 2x upsampling and a 3x3 convolution, as one 4x4 transposed convolution: 4/9 of the work."""

    def __init__(self, module: nn.Conv2d, mode: Mode) -> None:
        # Each input pixel stands for a 2x2 block, so each tap is the sum of a 2x2 window of the kernel.
        taps = F.pad(module.weight.float().flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
        taps = taps[:, :, 1:] + taps[:, :, :-1]
        taps = taps[..., 1:] + taps[..., :-1]
        self.weight, self.packed = taps.to(mode.dtype, memory_format=torch.channels_last), mode.packed
        self.bias = None if module.bias is None else module.bias.to(mode.dtype)
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_convolution_transpose_weight(
                self.weight, ONE, (0, 0), (2, 2), ONE, 1
            )

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed:
            return torch.ops.mkldnn._convolution_transpose_pointwise(
                x, self.weight, self.bias, ONE, (0, 0), (2, 2), ONE, 1, "none", [], ""
            )
        return F.conv_transpose2d(x, self.weight, self.bias, stride=2, padding=1)
