"""Which networks the rewritten forward pass covers; the rest run through their own `forward`."""

import torch
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor, nn

from .hardware import runs_fused

_COVERED_CONFIG = {
    "act_fn": ("silu", "swish"),
    "center_input_sample": (False,),
    "class_embed_type": (None,),
    "downsample_type": ("conv",),
    "mid_block_scale_factor": (1,),
    "mid_block_type": ("UNetMidBlock2D",),
    "resnet_time_scale_shift": ("default",),
    "time_embedding_type": ("positional",),
    "upsample_type": ("conv",),
}
_COVERED_BLOCKS = {"DownBlock2D", "AttnDownBlock2D", "UpBlock2D", "AttnUpBlock2D"}
_STOCK_HOMES = ("torch.nn.modules.", "diffusers.models.")


def runs_rewritten(unet: UNet2DModel) -> bool:
    """On an accelerator, the rewrite beats stock's forward pass only with our kernels."""
    return is_covered(unet) and (unet.device.type == "cpu" or runs_fused(unet.device))


def is_covered(unet: UNet2DModel) -> bool:
    return (
        type(unet) is UNet2DModel
        and all(unet.config[key] in values for key, values in _COVERED_CONFIG.items())
        and {*unet.config.down_block_types, *unet.config.up_block_types} <= _COVERED_BLOCKS
        and all(map(_is_untouched, unet.modules()))
    )


def _is_untouched(module: nn.Module) -> bool:
    """False for hooks, offloading, adapters and the like, all of which the rewrite would bypass."""
    return (
        type(module).__module__.startswith(_STOCK_HOMES)
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        and module._compiled_call_impl is None
        and (not isinstance(module, Attention) or type(module.processor) is AttnProcessor2_0)
    )


def stock_forward(unet: UNet2DModel, dtype: torch.dtype, x: Tensor, t: Tensor, labels: Tensor | None) -> Tensor:
    mixed = unet.dtype == torch.float32 and dtype != torch.float32
    with torch.autocast(x.device.type, dtype if mixed else None, enabled=mixed):
        return unet(x.to(unet.dtype), t, labels).sample.float()
