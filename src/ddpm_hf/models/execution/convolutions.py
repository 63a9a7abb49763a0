"""Convolutions on channels-last tensors, each the exact equal of a stock layer, and the choice among them."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import first_line
from ...runtime.devices import bf16_or_fp32
from . import winograd

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mode:
    """How a rewritten network is to run."""

    dtype: torch.dtype
    size: tuple[int, ...] | None = None  # batch, height and width, if weights are packed for that size
    training: bool = False
    fused: bool = False  # on our Triton kernels

    @property
    def packed(self) -> bool:
        """Whether weights are reordered once for oneDNN."""
        return self.size is not None

    def cast(self, kernel: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return kernel.to(self.dtype, memory_format=torch.channels_last), None if bias is None else bias.to(self.dtype)

    def halved(self, times: int) -> "Mode":
        return replace(self, size=self.size and (self.size[0], *(int(side / 2**times) for side in self.size[1:])))


ZERO = (0, 0)
ONE = (1, 1)
TWO = (2, 2)
onednn = torch.ops.mkldnn


def _input_shape(mode: Mode, channels: int) -> list[int] | None:
    return [mode.size[0], channels, *mode.size[1:]] if mode.size else None


class PackedConv:
    """A convolution for CPU inference, with weights reordered once for oneDNN.

    The best order depends on the input's size; packed for another, a kernel is silently reordered at every call.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, mode: Mode, stride: tuple, padding: tuple | str, groups: int = 1
    ) -> None:
        weight, bias = mode.cast(weight, bias)
        geometry = (padding, stride, ONE, groups)
        packed = onednn._reorder_convolution_weight(weight, *geometry, _input_shape(mode, groups * weight.shape[1]))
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


def packed_products(kernel: Tensor, tiles: int) -> Callable[[Tensor], Tensor]:
    """Return Winograd's 36 matrix products as one grouped 1x1 convolution of a row of tiles, with packed weights."""
    mode = Mode(torch.float32, size=(1, 1, tiles))
    grouped = PackedConv(kernel.flatten(0, 1)[:, :, None, None], None, mode, ONE, ZERO, groups=len(kernel))

    def mix(points: Tensor) -> Tensor:
        row = points.view(1, 1, len(points), -1).permute(0, 3, 1, 2)
        return grouped(row).permute(0, 2, 3, 1).reshape(*points.shape[:2], -1)

    return mix


def try_packing() -> None:
    """Raise an error if this PyTorch lacks one of the operators above, or calls it differently."""
    mode = Mode(torch.float32, size=(1, 2, 2))
    x = torch.zeros(1, 2, 2, 2, dtype=torch.float32, device="cpu").contiguous(memory_format=torch.channels_last)
    convolution = PackedConv(x.new_zeros(2, 2, 3, 3), None, mode, ONE, ONE)
    convolution(x, convolution(x))
    packed_upsampling(x.new_zeros(2, 2, 4, 4), None, mode)(x)


# Below these, Winograd's transforms cost more than it saves: the harmonic mean of a layer's channels, and the 4x4
# tiles of a call. Training transforms each kernel and its gradient at every step, so it needs more tiles.
WINOGRAD_MIN_CHANNELS = 96
WINOGRAD_MIN_TILES = 16
WINOGRAD_MIN_TRAINING_TILES = 64


class Layer(Protocol):
    def __call__(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        """Convolve x, and add `plus`."""


class Conv:
    def __init__(self, module: nn.Conv2d, mode: Mode) -> None:
        self.weight, self.bias = mode.cast(module.weight, module.bias)
        self.stride, self.padding = module.stride, module.padding

    def __call__(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        y = F.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        return y if plus is None else y.add_(plus)


class WideConv:
    """A wide 3x3 convolution, by Winograd's method for an input that is large enough. Each form is built on use."""

    def __init__(self, module: nn.Conv2d, mode: Mode) -> None:
        self.module, self.mode = module, mode

    @cached_property
    def by_winograd(self) -> Callable[[Tensor], Tensor]:
        """The layer for (B, H, W, C)."""
        kernel, bias = winograd.transform_kernel(self.module.weight), self.module.bias
        assert bias is not None  # diffusers' 3x3 layers all have one
        if self.mode.size is None:
            return lambda x: winograd.Winograd.apply(x, kernel, bias)
        tiles = min(winograd.PART_TILES, math.ceil(math.prod(self.mode.size) / 16))
        return partial(winograd.convolve, mix=packed_products(kernel, tiles), bias=bias)

    @cached_property
    def direct(self) -> Layer:
        return _direct(self.module, self.mode)

    def __call__(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        count, _, height, width = x.shape
        least = WINOGRAD_MIN_TRAINING_TILES if self.mode.training else WINOGRAD_MIN_TILES
        if height % 4 or width % 4 or count * height * width < 16 * least:
            return self.direct(x, plus)
        y = self.by_winograd(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return y if plus is None else y + plus if y.requires_grad else y.add_(plus)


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
    return WideConv(module, mode) if _suits_winograd(module, mode) else _direct(module, mode)


def _direct(module: nn.Conv2d, mode: Mode) -> Layer:
    if mode.packed:
        return PackedConv(module.weight, module.bias, mode, module.stride, module.padding)
    return Conv(module, mode)


def upsampling_convolution(module: nn.Conv2d, mode: Mode) -> Callable[[Tensor], Tensor]:
    """Return one layer for nearest 2x upsampling and then `module`. `mode` has the size before it."""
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
    """Tell whether a layer can gain. In half precision the transforms would round too much."""
    return (
        mode.dtype == torch.float32
        and module.weight.is_cpu
        and (module.kernel_size, module.stride, module.padding) == ((3, 3), ONE, ONE)
        and 2 / (1 / module.in_channels + 1 / module.out_channels) >= WINOGRAD_MIN_CHANNELS
        and not torch.compiler.is_compiling()
    )


def runs_packed(dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether oneDNN has kernels for `dtype` here, and PyTorch lets us pack weights for them."""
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
