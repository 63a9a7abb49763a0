"""Convolutions for CPU inference, with weights reordered once for oneDNN.

The best order depends on the input's size; packed for another, a kernel is silently reordered again at every call.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from .mode import Mode

ZERO = (0, 0)
ONE = (1, 1)
TWO = (2, 2)
onednn = torch.ops.mkldnn


def _input_shape(mode: Mode, channels: int) -> list[int] | None:
    return mode.size and [mode.size[0], channels, *mode.size[1:]]


class PackedConv:
    def __init__(self, weight: Tensor, bias: Tensor | None, mode: Mode, stride: tuple, padding: tuple | str) -> None:
        weight, bias = mode.cast(weight, bias)
        geometry = (padding, stride, ONE, 1)
        packed = onednn._reorder_convolution_weight(weight, *geometry, _input_shape(mode, weight.shape[1]))
        self.arguments = (packed, bias, *geometry)

    def __call__(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        if plus is None:
            return onednn._convolution_pointwise.default(x, *self.arguments, "none", [], "")
        if plus.shape[2:] == ONE:  # PyTorch 2.9's fused add fails on a single pixel
            return self(x).add_(plus)
        return onednn._convolution_pointwise.binary(x, plus, *self.arguments, "add", None, None, [], None)


def packed_upsampling(taps: Tensor, bias: Tensor | None, mode: Mode) -> Callable[[Tensor], Tensor]:
    geometry = (ONE, ZERO, TWO, ONE, 1)
    packed = onednn._reorder_convolution_transpose_weight(taps, *geometry, _input_shape(mode, len(taps)))
    return lambda x: onednn._convolution_transpose_pointwise(x, packed, bias, *geometry, "none", [], "")


class RowWinograd:
    """A 3x3 convolution by F(2, 3) down the rows (Lavin and Gray 2016): 2/3 of the multiplications."""

    def __init__(self, module: nn.Conv2d, mode: Mode) -> None:
        top, middle, bottom = module.weight.float().split(1, dim=2)
        rows = (top, (top + middle + bottom) / 2, (top - middle + bottom) / 2, bottom)
        biases = (None, module.bias, None, None)  # the second product enters both output rows
        half = replace(mode, size=mode.size and (mode.size[0], mode.size[1] // 2, mode.size[2]))
        self.above, self.of_sum, self.of_difference, self.below = (
            PackedConv(row, bias, half, ONE, (0, 1)) for row, bias in zip(rows, biases)
        )

    def __call__(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        even, odd = x[:, :, 0::2], x[:, :, 1::2]
        rows = torch.empty_like(even, memory_format=torch.channels_last)
        difference = self.of_difference(torch.sub(odd, even, out=rows))
        for_even = self.of_sum(torch.add(even, odd, out=rows), difference)
        for_odd = torch.sub(for_even, difference, alpha=2, out=difference)
        torch.neg(odd[:, :, :1], out=rows[:, :, :1])
        torch.sub(odd[:, :, :-1], odd[:, :, 1:], out=rows[:, :, 1:])
        for_even = self.above(rows, for_even)
        torch.sub(even[:, :, 1:], even[:, :, :-1], out=rows[:, :, :-1])
        torch.neg(even[:, :, -1:], out=rows[:, :, -1:])
        for_odd = self.below(rows, for_odd)

        y = torch.empty((*for_odd.shape[:2], *x.shape[2:]), dtype=x.dtype, memory_format=torch.channels_last)
        for first, half in enumerate((for_even, for_odd)):
            if plus is None:
                y[:, :, first::2] = half
            else:
                torch.add(half, plus[:, :, first::2], out=y[:, :, first::2])
        return y


def try_packing() -> None:
    """Raises if this PyTorch lacks one of the operators above, or calls it differently."""
    mode = Mode(torch.float32, size=(1, 2, 2))
    x = torch.zeros(1, 2, 2, 2, dtype=torch.float32, device="cpu").contiguous(memory_format=torch.channels_last)
    convolution = PackedConv(x.new_zeros(2, 2, 3, 3), None, mode, ONE, ONE)
    convolution(x, convolution(x))
    packed_upsampling(x.new_zeros(2, 2, 4, 4), None, mode)(x)
