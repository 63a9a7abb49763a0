"""The paper's networks, and three smaller ones, as plain `diffusers.UNet2DModel`s."""

import math
from dataclasses import dataclass
from typing import Any

from diffusers import UNet2DModel
from torch import nn

from .errors import InputError, check_choice, check_range, flag
from .models.info import ModelInfo

MIN_LEVELS = 3
MAX_SIDE = 2048
ATTENTION_SIDE = 16
LAST_LAYERS = ("conv2", "to_out.0", "conv_out")
LAST_LAYER_GAIN = 1e-5  # "zero" in the authors' code: a variance scale of 1e-10


@dataclass(frozen=True)
class Preset:
    size: int
    widths: tuple[int, ...]
    blocks: int = 2
    groups: int = 32
    dropout: float = 0.0
    attention: bool = True  # at 16x16; the middle block always has it


# Narrow networks get fewer groups: a group of one channel would cancel the time embedding added to it.
PRESETS = {
    "cifar10": Preset(32, (128, 256, 256, 256), dropout=0.1),
    "lsun256": Preset(256, (128, 128, 256, 256, 512, 512)),
    "small": Preset(32, (64, 128, 128), groups=16),
    "latent": Preset(16, (64, 96), blocks=1, groups=8, attention=False),
    "tiny": Preset(32, (32, 64, 64), blocks=1, groups=8, attention=False),
}


def create_unet(
    preset: str = "cifar10",
    sample_size: int | tuple[int, int] | None = None,
    in_channels: int = 3,
    out_channels: int | None = None,
    **overrides: Any,
) -> UNet2DModel:
    """Make a preset's network with the paper's initialisation, and as many levels as suit the size.

    Args:
        preset: `tiny`, `latent`, `small`, or the paper's `cifar10` or `lsun256`.
        sample_size: A side, or (height, width). Default: the preset's own.
        in_channels: The channels of x_t.
        out_channels: Default: as many; twice as many for a learned variance.
        overrides: Any other arguments of `UNet2DModel`.
    """
    check_choice("preset", preset, PRESETS)
    check_range("in_channels", in_channels, 1, whole=True)
    shape = PRESETS[preset]
    height, width = as_pair(shape.size if sample_size is None else sample_size)
    check_size((height, width), 2 ** (MIN_LEVELS - 1))
    widths = overrides.pop("block_out_channels", None) or _fit_widths(shape.widths, height, width)
    side = math.sqrt(height * width)
    has_attention = shape.attention and overrides.get("add_attention", True)
    attention_level = max(0, round(math.log2(side / ATTENTION_SIDE))) if has_attention else None
    kinds = ["Attn" if level == attention_level else "" for level in range(len(widths))]
    config = {
        "sample_size": height if height == width else (height, width),
        "in_channels": in_channels,
        "out_channels": out_channels or in_channels,
        "block_out_channels": widths,
        "down_block_types": tuple(f"{kind}DownBlock2D" for kind in kinds),
        "up_block_types": tuple(f"{kind}UpBlock2D" for kind in reversed(kinds)),
        "layers_per_block": shape.blocks,
        "norm_num_groups": shape.groups,
        "dropout": shape.dropout,
        # Where UNet2DModel's defaults are not the paper's.
        "attention_head_dim": None,
        "downsample_padding": 0,
        "flip_sin_to_cos": False,
        "freq_shift": 1,
        "norm_eps": 1e-6,
    }
    return initialise(UNet2DModel(**config | overrides))


def initialise(unet: UNet2DModel) -> UNet2DModel:
    """Draw uniform fan-average weights and zero the biases. Every residual branch ends at nearly zero."""
    for name, module in unet.named_modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(module.weight, LAST_LAYER_GAIN if name.endswith(LAST_LAYERS) else 1.0)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif name == "class_embedding" and isinstance(module, nn.Embedding):
            nn.init.zeros_(module.weight)
    return unet


def as_pair(size: Any) -> tuple[int, int]:
    height, width = size if isinstance(size, tuple | list) else (size, size)
    return height, width


def sample_shape(unet: UNet2DModel) -> tuple[int, int, int]:
    """Return (C, H, W) of x_t."""
    if unet.config.sample_size is None:
        raise InputError("the network's config has no sample_size, so the size of its pictures is unknown")
    pairing = ModelInfo.of(unet).pairing
    return unet.config.in_channels - (pairing.channels if pairing else 0), *as_pair(unet.config.sample_size)


def multiplications(unet: UNet2DModel) -> float:
    """Estimate the multiplications for one picture. A level has two 3x3 convolutions a block down, and three up."""
    config, pixels = unet.config, math.prod(sample_shape(unet)[1:])
    mixing = sum(width**2 * pixels / 4**level for level, width in enumerate(config.block_out_channels))
    return 9 * mixing * (5 * config.layers_per_block + 5)


def check_size(size: tuple[int, int], step: int) -> None:
    """Require sides that are multiples of `step`. Levels halve the picture, and must meet again on the way up."""
    for side in size:
        check_range("resolution", side, 1, MAX_SIDE, whole=True)
    if any(side % step for side in size):
        below = [max(step, side // step * step) for side in size]
        above = [-(-side // step) * step for side in size]
        nearest = dict.fromkeys(str(h) if h == w else f"{h}x{w}" for h, w in (below, above))
        raise InputError(
            f"the network cannot take {size[0]}x{size[1]} pictures (height x width): each side must be a "
            f"multiple of {step}. The nearest that work: {flag('resolution')} {' or '.join(nearest)}"
        )


def _fit_widths(widths: tuple[int, ...], height: int, width: int) -> tuple[int, ...]:
    """Drop the levels that the size cannot be halved for; add levels until the coarsest is about 8x8."""
    wanted = max(len(widths), 1 + round(math.log2(math.sqrt(height * width) / 8)))
    levels = min(MIN_LEVELS, len(widths))
    while levels < wanted and math.gcd(height, width) % 2**levels == 0 and min(height, width) > 2**levels:
        levels += 1
    return (widths + widths[-1:] * levels)[:levels]
