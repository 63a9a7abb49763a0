"""The pretrained autoencoder of a latent model: pictures in, pictures out."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from ..errors import InputError, first_line
from ..runtime.devices import autocast, bf16_or_fp32, exact_fp32
from ..runtime.graphs import Splitter
from ..runtime.names import locate

# Pixels at once. On a CPU more would only leave the cache.
CPU_PIXELS = 2**16
DEVICE_PIXELS = 2**21


def load_autoencoder(name: str | Path, cache_dir: str | Path | None, allow_pickle: bool) -> AutoencoderKL:
    """`name` is a Hub id or a folder: the autoencoder's own, or a latent model's."""
    location, is_local = locate(name, "autoencoder")
    inner = [part for part in ("vqvae", "vae") if is_local and os.path.isdir(os.path.join(location, part))]
    options: dict[str, Any] = {"subfolder": inner[0] if inner else None, "cache_dir": cache_dir}
    try:
        kind = AutoencoderKL.load_config(location, **options).get("_class_name")
        if kind != "AutoencoderKL":
            raise InputError(f"it is a {kind}, not an AutoencoderKL")
        autoencoder = AutoencoderKL.from_pretrained(location, use_safetensors=None if allow_pickle else True, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the autoencoder {name}: {first_line(error)}") from error
    return autoencoder.requires_grad_(False)


def reduction(autoencoder: AutoencoderKL) -> int:
    """How many pixels a latent covers along each side."""
    return 2 ** (len(autoencoder.config.block_out_channels) - 1)


def encode(autoencoder: AutoencoderKL, pictures: Tensor) -> Tensor:
    """(B, C, H, W) in [-1, 1] to the means of their latents, before `scaling_factor`."""
    return _run(autoencoder, lambda x: autoencoder.encode(x).latent_dist.mean, pictures, pictures[0, 0].numel())


def decode(autoencoder: AutoencoderKL, latents: Tensor) -> Tensor:
    """The reverse of `encode`."""
    pixels = latents[0, 0].numel() * reduction(autoencoder) ** 2
    return _run(autoencoder, lambda z: autoencoder.decode(z).sample, latents, pixels)


@torch.no_grad()
def _run(autoencoder: AutoencoderKL, function: Callable[[Tensor], Tensor], x: Tensor, pixels: int) -> Tensor:
    """`function` of a batch whose pictures have so many `pixels` each."""
    stored = next(autoencoder.parameters()).dtype
    dtype = bf16_or_fp32(x.device) if stored == torch.float32 else torch.float32  # autoencoders may overflow fp16
    x = x.to(stored, memory_format=torch.channels_last if x.is_cpu else torch.contiguous_format)
    splitter = Splitter(max(1, (CPU_PIXELS if x.is_cpu else DEVICE_PIXELS) // pixels))
    with exact_fp32(dtype, x.device), autocast(x.device, dtype):
        return splitter.run(lambda part: function(part).float().contiguous(), x)
