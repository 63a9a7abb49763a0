"""Which networks and devices the rewritten forward pass covers; the rest run through their own `forward`."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor, nn

from ...errors import first_line
from ...runtime.devices import autocast
from ..conditioning import Conditioning

logger = logging.getLogger(__name__)

# The rewrite reads what these keys decide from the layers themselves, so it covers any value.
_FREE_KEYS = {
    *("sample_size", "in_channels", "out_channels", "block_out_channels", "layers_per_block", "dropout"),
    *("down_block_types", "up_block_types", "downsample_padding", "add_attention", "attention_head_dim"),
    *("norm_num_groups", "attn_norm_num_groups", "norm_eps", "num_class_embeds", "num_train_timesteps"),
    *("time_embedding_dim", "freq_shift", "flip_sin_to_cos"),
}
_COVERED_CONFIG = {
    "act_fn": ("silu", "swish"),
    "center_input_sample": (False,),
    "class_embed_type": (None,),
    "downsample_type": ("conv",),
    "mid_block_scale_factor": (1,),
    "mid_block_type": ("UNetMidBlock2D",),
    "resnet_time_scale_shift": ("default",),
    "time_embedding_type": ("positional", "learned"),
    "upsample_type": ("conv",),
}
_COVERED_BLOCKS = {"DownBlock2D", "AttnDownBlock2D", "UpBlock2D", "AttnUpBlock2D"}
_STOCK_HOMES = ("torch.nn.modules.", "diffusers.models.")
EQUAL_FORWARDS: list[Callable[..., object]] = []  # ours, which compute what stock's does


def device_of(unet: UNet2DModel) -> torch.device:
    """Return a network's device. `unet.device` walks every module, which takes as long as a small forward pass."""
    return next(unet.parameters()).device


def runs_rewritten(unet: UNet2DModel) -> bool:
    """Tell whether to use the rewrite. On an accelerator, it beats stock's forward pass only with our kernels."""
    device = device_of(unet)
    return is_covered(unet) and (device.type == "cpu" or runs_fused(device))


def is_covered(unet: UNet2DModel) -> bool:
    return (
        type(unet) is UNet2DModel
        and all(_is_known(key, value) for key, value in unet.config.items())
        and {*unet.config.down_block_types, *unet.config.up_block_types} <= _COVERED_BLOCKS
        and is_plain(unet)
    )


def _is_known(key: str, value: object) -> bool:
    """Tell whether the rewrite knows a setting. A key from a newer diffusers may change the function in any way."""
    return key.startswith("_") or key in _FREE_KEYS or value in _COVERED_CONFIG.get(key, ())


def is_plain(unet: UNet2DModel) -> bool:
    """Tell whether a network is only its config and weights, with no hooks, offloading, adapters or the like."""
    return all(map(_is_untouched, unet.modules()))


def _is_untouched(module: nn.Module) -> bool:
    # These attributes are private. Without them nothing can be ruled out.
    hooks = [getattr(module, name, True) for name in ("_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl")]
    # Under mixed precision Accelerate wraps a network's `forward` in autocast, which changes nothing but the precision.
    forward = getattr(vars(module).get("_original_forward", module.forward), "__func__", None)
    return (
        type(module).__module__.startswith(_STOCK_HOMES)
        and not any(hooks)
        and (forward is type(module).forward or forward in EQUAL_FORWARDS)
        and (not isinstance(module, Attention) or type(module.processor) is AttnProcessor2_0)
    )


def stock_forward(unet: UNet2DModel, dtype: torch.dtype, x: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
    with autocast(x.device, dtype if unet.dtype == torch.float32 else torch.float32):
        return unet(x.to(unet.dtype), t, conditioning.labels).sample.float()


@cache
def runs_fused(device: torch.device) -> bool:
    """Tell whether our Triton kernels run on `device`."""
    if device.type != "cuda":
        return False
    try:
        from .fused import try_kernels

        with torch.cuda.device(device):
            try_kernels(device)
    except Exception as error:  # a missing package, compiler or header, or an old card: each fails its own way
        logger.warning("Triton does not run here (%s), so diffusers' slower forward pass is used", first_line(error))
        return False
    return True
