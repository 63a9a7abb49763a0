"""A pipeline's guide: when it is used, and its folder beside the parts that stock diffusers knows."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from diffusers import UNet2DModel

from ..errors import InputError, check_range, first_line, flag
from ..models.execution import Network, lay_out
from ..models.guide import Autoguided, Guide
from ..models.info import GuideInfo, update_info
from ..runs.names import GUIDE

if TYPE_CHECKING:
    from .pipeline import DDPMPipeline

logger = logging.getLogger(__name__)

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")


def usual_scale(pipe: "DDPMPipeline", sampler: str | None = "fast") -> float:
    """Only our own sampler is guided by default, so that the others give stock's pictures."""
    return pipe.guide.scale if pipe.guide and sampler == "fast" else 1.0


def autoguided(pipe: "DDPMPipeline", network: Network, scale: float) -> Network | Autoguided:
    check_range("autoguidance_scale", scale, 0)
    if scale == 1:
        return network
    if pipe.guide is None:
        raise InputError(f"{flag('autoguidance_scale')} needs a model with a guide, and this one has none")
    return Autoguided(network, pipe.guide.network(pipe.execution_device, network.dtype), scale)


def save_guide(pipe: "DDPMPipeline", folder: Path) -> None:
    """Before the other parts, since the network's config tells of it."""
    guide = pipe.guide
    update_info(pipe.unet, guide=GuideInfo(guide.steps, guide.scale) if guide else None)
    if guide:
        guide.unet.save_pretrained(folder / GUIDE)


def load_guide(pipe: "DDPMPipeline", location: str, options: dict[str, Any]) -> Guide | None:
    """`options` are those of `from_pretrained`. A network that was passed in there has no guide."""
    note = pipe.info.guide
    if not note or "unet" in options:
        return None
    hub_options = {name: options[name] for name in HUB_OPTIONS if name in options}
    try:
        unet = UNet2DModel.from_pretrained(location, subfolder=GUIDE, use_safetensors=True, **hub_options)
    except OSError as error:  # as when stock diffusers has saved or downloaded the model
        logger.warning("The model's guide cannot be loaded, so it samples without one: %s", first_line(error))
        return None
    unet.register_to_config(_name_or_path="")
    return Guide(lay_out(unet, torch.contiguous_format), note.steps, note.scale)
