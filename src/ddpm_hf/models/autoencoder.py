"""The pretrained autoencoder of a latent model: pictures in, pictures out."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from ..errors import InputError, first_line
from ..runtime.devices import autocast, bf16_or_fp32, exact_fp32
from ..runtime.graphs import Splitter
from ..runtime.names import locate
from .execution import fingerprint, lay_out
from .execution.convolutions import Mode, runs_packed
from .execution.rewrite import rewrite_coder
from .execution.support import is_plain

# Pixels at once. On a CPU more would only leave the cache.
CPU_PIXELS = 2**16
DEVICE_PIXELS = 2**21


def load_autoencoder(name: str | Path, cache_dir: str | Path | None, allow_pickle: bool) -> AutoencoderKL:
    """Load an autoencoder from a Hub id or a folder: its own, or that of a pipeline which holds it."""
    location, _ = locate(name, "autoencoder")
    try:
        subfolder = _first(partial(_check_kind, location, cache_dir=cache_dir), "subfolder", (None, "vqvae", "vae"))
        options = {"subfolder": subfolder, "cache_dir": cache_dir, "use_safetensors": None if allow_pickle else True}
        load = partial(AutoencoderKL.from_pretrained, location, **options)
        autoencoder = _first(load, "variant", (None, "fp16", "bf16")).requires_grad_(False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the autoencoder {name}: {first_line(error)}") from error
    return lay_out(autoencoder, torch.contiguous_format)  # unaligned weights would round otherwise than on a resume


def _first(function: Callable[..., Any], argument: str, values: tuple[str | None, ...]) -> Any:
    """Return what `function` gives for the first value that it finds files for, or else raise its first error."""
    errors = []
    for value in values:
        try:
            return function(**{argument: value})
        except OSError as error:
            errors.append(error)
    raise errors[0]


def _check_kind(location: str, subfolder: str | None, cache_dir: str | Path | None) -> str | None:
    kind = AutoencoderKL.load_config(location, subfolder=subfolder, cache_dir=cache_dir).get("_class_name")
    if kind != "AutoencoderKL":
        raise InputError(f"it is a {kind}, not an AutoencoderKL")
    return subfolder


def reduction(autoencoder: AutoencoderKL) -> int:
    """Return how many pixels a latent covers along each side."""
    return 2 ** (len(autoencoder.config.block_out_channels) - 1)


def encode(autoencoder: AutoencoderKL, pictures: Tensor) -> Tensor:
    """Turn (B, C, H, W) in [-1, 1] into the means of their latents, before `scaling_factor`."""
    if not _runs_rewritten(autoencoder, pictures):
        return _run(autoencoder, lambda x: autoencoder.encode(x).latent_dist.mean, pictures, 1)
    mix = autoencoder.quant_conv or torch.nn.Identity()
    encoder = partial(_rewritten, autoencoder.encoder, fingerprint(autoencoder.encoder))
    return _run(autoencoder, lambda x: mix(encoder(x)).chunk(2, 1)[0], pictures, 1)


def decode(autoencoder: AutoencoderKL, latents: Tensor) -> Tensor:
    """Reverse `encode`."""
    if not _runs_rewritten(autoencoder, latents):
        return _run(autoencoder, lambda z: autoencoder.decode(z).sample, latents, reduction(autoencoder))
    mix = autoencoder.post_quant_conv or torch.nn.Identity()
    decoder = partial(_rewritten, autoencoder.decoder, fingerprint(autoencoder.decoder))
    return _run(autoencoder, lambda z: decoder(mix(z)), latents, reduction(autoencoder))


@torch.no_grad()
def _run(autoencoder: AutoencoderKL, function: Callable[[Tensor], Tensor], x: Tensor, zoom: int) -> Tensor:
    """Apply `function` to a batch whose pictures are `zoom` times as wide and high as `x`."""
    stored = next(autoencoder.parameters()).dtype
    dtype = bf16_or_fp32(x.device) if stored == torch.float32 else torch.float32  # autoencoders may overflow fp16
    x = x.to(stored, memory_format=torch.channels_last if x.is_cpu else torch.contiguous_format)
    splitter = Splitter(max(1, (CPU_PIXELS if x.is_cpu else DEVICE_PIXELS) // (x[0, 0].numel() * zoom**2)))
    with exact_fp32(dtype, x.device), autocast(x.device, dtype):
        return splitter.run(lambda part: function(part).float().contiguous(), x)


def _runs_rewritten(autoencoder: AutoencoderKL, x: Tensor) -> bool:
    """Tell whether to use our forward pass, which gains on a CPU that computes in float32."""
    config = autoencoder.config
    return (
        x.is_cpu
        and autoencoder.dtype == bf16_or_fp32(x.device) == torch.float32
        and type(autoencoder) is AutoencoderKL
        and config.act_fn in ("silu", "swish")
        and {*config.down_block_types, *config.up_block_types} == {"DownEncoderBlock2D", "UpDecoderBlock2D"}
        and not autoencoder.use_tiling
        and is_plain(autoencoder)
    )


# The layers of the encoder or decoder that ran last, and its hash. They take four times the memory of its weights.
_kept: WeakKeyDictionary[torch.nn.Module, tuple[str, list[Callable[[Tensor], Tensor]]]] = WeakKeyDictionary()


def _rewritten(coder: torch.nn.Module, now: str, x: Tensor) -> Tensor:
    """Run an encoder or decoder whose weights have the hash `now`."""
    weights, layers = _kept.get(coder, ("", []))
    if weights != now:
        _kept.clear()
        size = (len(x), *x.shape[2:]) if runs_packed(torch.float32, x.device) else None
        _kept[coder] = _, layers = now, rewrite_coder(coder, Mode(torch.float32, size=size))
    for layer in layers:
        x = layer(x.contiguous(memory_format=torch.channels_last))
    return x
