"""The forward passes of `UNet2DModel` and `AutoencoderKL`, rearranged.

Building one derives weights from the parameters, differentiably.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .convolutions import FusedConv, Layer, Mode, convolution, upsampling_convolution
from .norms import Norm


def _dropout(x: Tensor, rate: float) -> Tensor:
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    # The CPU's generator is serial and slow, so each 64-bit draw decides four values.
    draws = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16).as_strided(x.shape, x.stride()) >= round(rate * 2**16) - 2**15
    return (x * kept.view(torch.uint8).to(x.dtype)).div_(1 - rate)


def _in_fp32(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.weight.float(), layer.bias.float()


def can_fold(module: Attention) -> bool:
    return module.heads == 1 and module.to_q.in_features == module.to_q.out_features


class SelfAttention:
    def __init__(self, module: Attention, mode: Mode) -> None:
        self.norm = Norm(module.group_norm, mode, silu=False)
        self.heads = module.heads
        layers = module.to_q, module.to_k, module.to_v, module.to_out[0]
        (wq, bq), (wk, bk), (wv, bv), (wo, bo) = map(_in_fp32, layers)
        wq, bq = wq * module.scale, bq * module.scale
        self.folded = can_fold(module)
        if self.folded:
            # q·k is bilinear in the pixels (the key's bias cancels in the softmax), and softmax rows sum
            # to 1, so the pixels themselves serve as keys and values: two projections instead of four.
            # The bias stays in the graph because distributed training wants a gradient for every parameter.
            first, last = (wk.T @ wq, wk.T @ bq + 0 * bk), (wo @ wv, wo @ bv + bo)
        else:
            first, last = (torch.cat([wq, wk, wv]), torch.cat([bq, bk, bv])), (wo, bo)
        self.first = [tensor.to(mode.dtype) for tensor in first]
        self.last = [] if mode.fused else [tensor.to(mode.dtype) for tensor in last]
        self.fused_last = FusedConv(last[0][:, :, None, None], last[1], mode, F.conv2d) if mode.fused else None

    def __call__(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        pixels = self.norm(x).permute(0, 2, 3, 1).reshape(batch, height * width, channels)
        projected = F.linear(pixels, *self.first)
        qkv = (projected, pixels, pixels) if self.folded else projected.chunk(3, dim=2)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in qkv)
        mixed = F.scaled_dot_product_attention(q, k, v, scale=1.0).transpose(1, 2).flatten(2)
        if self.fused_last:
            return self.fused_last(mixed.unflatten(1, (height, width)).permute(0, 3, 1, 2), x)
        return F.linear(mixed, *self.last).view(batch, height, width, channels).permute(0, 3, 1, 2) + x


class Stage:
    """A residual block, and the attention after it if there is one."""

    def __init__(self, resnet: ResnetBlock2D, attention: Attention | None, mode: Mode) -> None:
        self.norm1, self.norm2 = Norm(resnet.norm1, mode), Norm(resnet.norm2, mode)
        if resnet.time_emb_proj is not None:  # an autoencoder's has none
            self.time_weight, self.time_bias = resnet.time_emb_proj.weight, resnet.time_emb_proj.bias
        first, second, shortcut = resnet.conv1, resnet.conv2, resnet.conv_shortcut
        self.conv1: Layer
        self.conv2: Layer
        self.shortcut: Layer | None
        if mode.fused:
            # A bias costs a pass over the pixels there, so each joins something that is added later anyway.
            self.time_bias = self.time_bias.float() + first.bias
            last_bias = second.bias if shortcut is None else second.bias.float() + shortcut.bias
            self.conv1 = FusedConv.of(first, None, mode)
            self.conv2 = FusedConv.of(second, last_bias, mode)
            self.shortcut = None if shortcut is None else FusedConv.of(shortcut, None, mode)
        else:
            self.conv1, self.conv2 = convolution(first, mode), convolution(second, mode)
            self.shortcut = None if shortcut is None else convolution(shortcut, mode)
        self.attention = None if attention is None else SelfAttention(attention, mode)
        self.dropout = resnet.dropout.p if mode.training and resnet.dropout.training else 0.0

    def __call__(self, shift: Tensor | None, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if skip is not None:
            x = torch.cat([x, skip], dim=1)
        h = self.norm2(self.conv1(self.norm1(x)), shift)
        h = self.conv2(_dropout(h, self.dropout) if self.dropout else h, self.shortcut(x) if self.shortcut else x)
        return self.attention(h) if self.attention else h


def _stages(block: Any, mode: Mode) -> list[Stage]:
    attentions = list(getattr(block, "attentions", []))
    attentions += [None] * (len(block.resnets) - len(attentions))
    return [Stage(resnet, attention, mode) for resnet, attention in zip(block.resnets, attentions)]


class RewrittenUNet:
    def __init__(self, unet: UNet2DModel, mode: Mode) -> None:
        self.dtype = mode.dtype
        self.recompute = mode.training and unet.is_gradient_checkpointing
        self.pads_downsampling = unet.config.downsample_padding == 0
        # Most of half precision's error is the rounding of x_t and of the output, and these layers are cheap.
        ends = mode if mode.training else replace(mode, dtype=torch.float32)
        self.conv_in, self.conv_out = convolution(unet.conv_in, ends), convolution(unet.conv_out, ends)
        self.end_dtype = ends.dtype
        self.norm_out = Norm(unet.conv_norm_out, mode)
        self.down, self.up = [], []
        for block in unet.down_blocks:
            downsample = convolution(block.downsamplers[0].conv, mode) if block.downsamplers else None
            self.down.append((_stages(block, mode), downsample))
            mode = mode.halved(1) if downsample else mode
        self.middle = _stages(unet.mid_block, mode)
        for block in unet.up_blocks:
            upsample = upsampling_convolution(block.upsamplers[0].conv, mode) if block.upsamplers else None
            self.up.append((_stages(block, mode), upsample))
            mode = mode.halved(-1)

        self.sinusoids, self.class_embedding = unet.time_proj, unet.class_embedding
        self.time_layers = _in_fp32(unet.time_embedding.linear_1), _in_fp32(unet.time_embedding.linear_2)
        # Every stage's projection of the time embedding, as one matrix.
        stages = [stage for group, _ in [*self.down, (self.middle, None), *self.up] for stage in group]
        self.widths = [len(stage.time_bias) for stage in stages]
        self.projection = (
            torch.cat([stage.time_weight for stage in stages]).float(),
            torch.cat([stage.time_bias for stage in stages]).float(),
        )

    def embed(self, t: Tensor, labels: Tensor | None, offset: Tensor | None = None) -> Tensor:
        """Return what the stages add for time, class and any other `offset`: (B or 1, sum of widths), in float32."""
        embedding = F.linear(F.silu(F.linear(self.sinusoids(t).float(), *self.time_layers[0])), *self.time_layers[1])
        if self.class_embedding is not None:
            embedding = embedding + self.class_embedding(labels)
        if offset is not None:
            embedding = embedding + offset
        return F.linear(F.silu(embedding), *self.projection)

    def __call__(self, x: Tensor, embedding: Tensor) -> Tensor:
        shifts = iter(embedding.split(self.widths, dim=1))

        def run(stage: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
            if self.recompute:
                stage = partial(checkpoint, stage, use_reentrant=False)
            return stage(next(shifts), *inputs)

        # With one channel both layouts are the same bytes, and the convolution may answer in either.
        h = self.conv_in(x.to(self.end_dtype, memory_format=torch.channels_last))
        skips = [h := h.to(self.dtype).contiguous(memory_format=torch.channels_last)]
        for stages, downsample in self.down:
            for stage in stages:
                skips.append(h := run(stage, h))
            if downsample is not None:
                skips.append(h := downsample(F.pad(h, (0, 1, 0, 1)) if self.pads_downsampling else h))
        for stage in self.middle:
            h = run(stage, h)
        for stages, upsample in self.up:
            for stage in stages:
                h = run(stage, h, skips.pop())
            if upsample is not None:
                h = upsample(h)
        return self.conv_out(self.norm_out(h).to(self.end_dtype)).float().contiguous()


def rewrite_coder(coder: Any, mode: Mode) -> list[Callable[[Tensor], Tensor]]:
    """Return the layers of an `AutoencoderKL`'s encoder or decoder, in order. `mode` has the size of their input."""
    layers: list[Callable[[Tensor], Tensor]] = [convolution(coder.conv_in, mode)]
    for block in [*getattr(coder, "down_blocks", []), coder.mid_block, *getattr(coder, "up_blocks", [])]:
        layers += [partial(stage, None) for stage in _stages(block, mode)]
        if getattr(block, "downsamplers", None):
            layers += [partial(F.pad, pad=(0, 1, 0, 1)), convolution(block.downsamplers[0].conv, mode)]
            mode = mode.halved(1)
        elif getattr(block, "upsamplers", None):
            layers.append(upsampling_convolution(block.upsamplers[0].conv, mode))
            mode = mode.halved(-1)
    return [*layers, Norm(coder.conv_norm_out, mode), convolution(coder.conv_out, mode)]
