"""The CUDA forms of the layers that are bound by memory, with their gradients. Importing this needs Triton.

PyTorch's own CUDA group norm transposes a channels-last tensor twice, and a convolution adds its bias in a pass of
its own. Between them they take two thirds of the paper's network's time.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import kernels

# The best of a sweep on an H100.
SLAB_CHANNELS, TILE_VALUES, WARPS = 32, 2048, 4
MAX_SLAB_CHANNELS = 128  # unless one group is wider; the kernels rely on that
# A picture's pixels are split into chunks only while there are too few programs to fill a large GPU.
MIN_PROGRAMS, MAX_CHUNKS = 256, 32
ADD_ROWS, ADD_COLUMNS = 32, 64
ADD_OPTIONS = {"ROWS": ADD_ROWS, "COLUMNS": ADD_COLUMNS, "enable_fp_fusion": True}


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _slab(channels: int, group: int) -> int:
    """Choose how many channels a program takes: whole groups, and a multiple of 16 if possible, for wide loads."""
    widths = [width for width in range(group, channels + 1, group) if channels % width == 0]
    aligned = [width for width in widths if width % 16 == 0 and width <= MAX_SLAB_CHANNELS]
    return min(aligned or widths, key=lambda width: abs(math.log(width / SLAB_CHANNELS)))


def _run_norm(kernel: Any, x: Tensor, *tensors: Tensor, groups: int, **options: Any) -> Tensor:
    """Launch both passes of a norm kernel over x (B, C, H, W); returns its sums, (B, chunks, 3, C)."""
    batch, channels, height, width = x.shape
    pixels, group = height * width, channels // groups
    slab = _slab(channels, group)
    columns = 1 << (slab - 1).bit_length()
    rows = max(1, TILE_VALUES // columns)
    slabs = batch * channels // slab
    span = max(4 * rows, math.ceil(pixels / min(MAX_CHUNKS, math.ceil(MIN_PROGRAMS / slabs))))
    chunks = math.ceil(pixels / span)
    sums = x.new_empty((batch, chunks, 3, channels), dtype=torch.float32)
    options |= {"pixels": pixels, "channels": channels, "span": span, "slab": slab, "group": group}
    options |= {"ROWS": rows, "COLUMNS": columns, "num_warps": WARPS, "enable_fp_fusion": True}
    for sums_pass, apply_pass in [(1, 1)] if chunks == 1 else [(1, 0), (0, 1)]:
        kernel[slabs, chunks](x, *tensors, sums, sums_pass=sums_pass, apply_pass=apply_pass, **options)
    return sums


class GroupNorm(torch.autograd.Function):
    """silu(norm(x + shift)). x: (B, C, H, W); shift: (B or 1, C) or None; it, weight and bias are float32."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shift: Tensor | None, weight: Tensor, bias: Tensor, groups: int, eps: float, silu: bool
    ) -> Tensor:
        x = _channels_last(x)
        y = torch.empty_like(x)
        moments = x.new_empty((len(x), 2, x.shape[1]), dtype=torch.float32)
        added = (bias if shift is None else shift).expand(len(x), -1)
        ctx.options = {"groups": groups, "silu": int(silu)}
        ctx.save_for_backward(x, weight, bias, moments)
        shifting = {"shift_stride": added.stride(0), "has_shift": int(shift is not None)}
        _run_norm(kernels.norm_forward, x, added, weight, bias, y, moments, eps=eps, **shifting, **ctx.options)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, bias, moments = ctx.saved_tensors
        of_x = torch.empty_like(x)
        sums = _run_norm(kernels.norm_backward, x, _channels_last(of_y), weight, bias, of_x, moments, **ctx.options)
        each_picture = sums[:, 0] if sums.shape[1] == 1 else sums.sum(1)
        of_bias, of_weight = each_picture[:, :2].sum(0)
        return of_x, each_picture[:, 2] if ctx.needs_input_grad[1] else None, of_weight, of_bias, None, None, None


class AddBias(torch.autograd.Function):
    """x + bias + plus. x and plus: (B, C, H, W); bias: (C,) in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, plus: Tensor | None) -> Tensor:
        x = _channels_last(x)
        y = torch.empty_like(x)
        other = x if plus is None else _channels_last(plus)
        count, channels = x.numel() // len(bias), len(bias)
        launch = kernels.add_bias[math.ceil(count / ADD_ROWS), math.ceil(channels / ADD_COLUMNS)]
        launch(x, bias, other, y, count, channels, int(plus is not None), **ADD_OPTIONS)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grad = _channels_last(grad)
        count, channels = grad.numel() // grad.shape[1], grad.shape[1]
        span = max(4 * ADD_ROWS, math.ceil(count / MIN_PROGRAMS))
        sums = grad.new_empty((math.ceil(count / span), channels), dtype=torch.float32)
        launch = kernels.sum_pixels[len(sums), math.ceil(channels / ADD_COLUMNS)]
        launch(grad, sums, count, channels, span, **ADD_OPTIONS)
        return grad, sums.sum(0), grad if ctx.needs_input_grad[2] else None


def try_kernels(device: torch.device) -> None:
    """Raise an error if Triton cannot build or launch a kernel here, as without a C compiler or Python's headers."""
    AddBias.apply(torch.zeros(1, 16, 1, 1, device=device), torch.zeros(16, device=device), None)
