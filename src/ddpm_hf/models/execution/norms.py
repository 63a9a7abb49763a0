"""Group normalisation of channels-last tensors, with the add before it and the SiLU after it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .convolutions import Mode

# ATen's CPU kernel walks smaller maps, and the gradient of these too, group by group at a fifth of its speed.
NATIVE_MIN_PIXELS = 1024
# Below this many values, more and smaller operations cost more than that.
AFFINE_MIN_VALUES = 2**16


class Norm:
    def __init__(self, module: nn.GroupNorm, mode: Mode, silu: bool = True) -> None:
        self.fused = mode.fused
        self.groups, self.eps, self.silu = module.num_groups, module.eps, silu
        self.weight, self.bias = module.weight.float(), module.bias.float()

    def __call__(self, x: Tensor, shift: Tensor | None = None) -> Tensor:
        """Normalise x + shift, where `shift` is (B or 1, C) in float32. If it is given, x may be overwritten."""
        if self.fused:
            from .fused import GroupNorm

            return GroupNorm.apply(x, shift, self.weight, self.bias, self.groups, self.eps, self.silu)
        native_is_slow = x.requires_grad or x.shape[2] * x.shape[3] < NATIVE_MIN_PIXELS
        if native_is_slow and x.numel() >= AFFINE_MIN_VALUES and not torch.compiler.is_compiling():
            weight, bias = self.weight.view(self.groups, -1), self.bias.view(self.groups, -1)
            shift = weight.new_zeros(()) if shift is None else shift.unflatten(1, weight.shape)
            pixels = x.permute(0, 2, 3, 1).flatten(1, 2)
            y = _AffineNorm.apply(pixels, shift, weight, bias, self.eps, self.silu)
            return y.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        if shift is not None:
            x = x.add_(shift[:, :, None, None].to(x.dtype))
        x = F.group_norm(x, self.groups, self.weight, self.bias, self.eps)
        return F.silu(x, inplace=not x.requires_grad) if self.silu else x


class _AffineNorm(torch.autograd.Function):
    """The norm as x * scale + offset, one pair for each picture and channel.

    Every pass over the pixels then runs along the contiguous axis, and only x is kept for the gradient.
    x: (B, pixels, C); shift: (B or 1, groups, D); weight and bias: (groups, D).
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float, silu: bool) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        mean = wide.mean(1).view(-1, *weight.shape)
        square = wide.mul_(wide).mean(1).view_as(mean)
        recentre = shift - (mean + shift).mean(2, keepdim=True)
        variance = torch.addcmul(square, recentre, torch.add(recentre, mean, alpha=2)).mean(2, keepdim=True)
        rstd = variance.clamp_(min=0).add_(eps).rsqrt_()
        scale = rstd * weight
        scale, offset = _beside(x, scale), _beside(x, torch.addcmul(bias, recentre, scale))
        ctx.save_for_backward(x, weight, mean, recentre, rstd, scale, offset)
        ctx.silu = silu
        y = torch.addcmul(offset, x, scale)
        return F.silu(y, inplace=True) if silu else y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, mean, recentre, rstd, scale, offset = ctx.saved_tensors
        pixels = x.shape[1]
        if ctx.silu:
            grad = torch.ops.aten.silu_backward(grad, torch.addcmul(offset, x, scale))
        of_bias = grad.sum(1).float().view_as(mean)
        of_weight = torch.addcmul((grad * x).sum(1).float().view_as(mean), recentre, of_bias) * rstd
        # The group's variance pulls every pixel back in proportion to itself, and its mean by a constant.
        slope = ((weight * of_weight).mean(2, keepdim=True) * rstd * rstd / -pixels).expand_as(mean)
        constant = slope * recentre - (weight * of_bias).mean(2, keepdim=True) * rstd / pixels
        of_x = torch.addcmul(_beside(x, constant), x, _beside(x, slope)).addcmul_(grad, scale)
        of_shift = None
        if ctx.needs_input_grad[1]:
            of_shift = rstd * weight * of_bias + pixels * torch.addcmul(constant, slope, mean)
        return of_x, of_shift, of_weight.sum(0), of_bias.sum(0), None, None


def _beside(x: Tensor, per_channel: Tensor) -> Tensor:
    return per_channel.reshape(len(x), 1, -1).to(x.dtype)
