"""Convolutions on channels-last tensors, each the exact equal of a stock layer, and the choice among them."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import first_line
from ...runtime.devices import bf16_or_fp32, cpu_has

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mode:
    """How a rewritten network is to run."""

    dtype: torch.dtype
    size: tuple[int, int, int] | None = None  # batch, height and width, if weights are packed for that size
    training: bool = False
    fused: bool = False  # on our Triton kernels

    @property
    def packed(self) -> bool:
        """Whether weights are reordered once for oneDNN."""
        return self.size is not None

    def cast(self, kernel: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return kernel.to(self.dtype, memory_format=torch.channels_last), None if bias is None else bias.to(self.dtype)

    def halved(self, times: int) -> "Mode":
        return replace(self, size=self.size and (self.size[0], self.size[1] >> times, self.size[2] >> times))


ZERO = (0, 0)
ONE = (1, 1)
TWO = (2, 2)
onednn = torch.ops.mkldnn


def _input_shape(mode: Mode, channels: int) -> list[int] | None:
    return mode.size and [mode.size[0], channels, *mode.size[1:]]


class PackedConv:
    """A convolution for CPU inference, with weights reordered once for oneDNN.

    The best order depends on the input's size; packed for another, a kernel is silently reordered at every call.
    """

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
    """Return the cheapest form of `module`."""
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


def runs_packed(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether oneDNN has kernels for `dtype` here, and PyTorch lets us pack weights for them."""
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and dtype in (torch.float32, bf16_or_fp32(device))
        and _can_pack()
    )


@cache
def _can_pack() -> bool:
    """Try oneDNN's operators. They are private, so any release may drop or change them."""
    try:
        try_packing()
    except (AttributeError, RuntimeError, TypeError) as error:
        logger.info("This PyTorch cannot pack weights (%s), so sampling is slower", first_line(error))
        return False
    return True


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Tell whether this is Intel's AMX, which multiplies bf16 several times faster than it can add it."""
    return dtype == torch.bfloat16 and cpu_has("amx_tile")
