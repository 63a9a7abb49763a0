"""What a run knows of its network before it has read the pictures."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKL, UNet2DModel
from safetensors import safe_open
from torch import Tensor

from ....errors import InputError, first_line
from ....models.autoencoder import reduction
from ....models.execution.support import is_plain
from ....models.notes import KEY
from ....models.pairing import Pairing
from ....pipeline.loading import load_pipeline
from ....pipeline.pipeline import DDPMPipeline
from ....runs.names import STATE_TENSORS
from ....runtime.choices import CHANNEL_COUNTS
from ....unet import MIN_LEVELS, as_pair
from ...config import TrainConfig
from .latents import find_autoencoder
from .pairs import check_request
from .unet_configs import check_unet_config


@dataclass(frozen=True)
class StartingPoint:
    """What is known of the network before the pictures are read: a whole model, a config and weights, or less."""

    pipeline: DDPMPipeline | None = None
    unet_config: dict[str, Any] | None = None
    weights: dict[str, Tensor] | None = None
    autoencoder: AutoencoderKL | None = None

    @classmethod
    def of(cls, config: TrainConfig, checkpoint: Path | None, unet: UNet2DModel | None) -> "StartingPoint":
        pipeline, described, weights, name = None, None, None, "unet"
        if unet is not None:
            _check_given(config, unet)
        if origin := checkpoint or config.pretrained_model_name_or_path:
            pipeline = load_pipeline(origin, config.cache_dir, "cpu", config.allow_pickle)
            pipeline.check_is_diffusion("be fine-tuned as a diffusion model")
            described, name = dict(pipeline.unet.config), f"the model {origin}"
        elif unet is not None:
            described, weights = dict(unet.config), unet.state_dict()
        elif config.model_config_name_or_path:
            described, name = read_unet_config(config), f"the network config {config.model_config_name_or_path}"
        point = cls(pipeline, described, weights, find_autoencoder(config, pipeline))
        check_request(config, point.pairing, point.autoencoder is not None, checkpoint is not None)
        if described is not None:
            check_unet_config(described, name)
        if point.channels not in (None, *CHANNEL_COUNTS):
            raise InputError(f"{name} cannot be used: in_channels is {point.channels}, but pictures have 1, 3 or 4")
        return point

    @property
    def reduction(self) -> int:
        """Pixels along each side of what the network takes for one."""
        return 1 if self.autoencoder is None else reduction(self.autoencoder)

    @property
    def channels(self) -> int | None:
        """Of the pictures."""
        if self.autoencoder is not None:
            return self.autoencoder.config.in_channels
        if not self.unet_config:
            return None
        pairing = self.described_pairing
        return self.unet_config.get("in_channels", 3) - (pairing.channels if pairing else 0)

    @property
    def described_pairing(self) -> Pairing | None:
        note = (self.unet_config or {}).get(KEY, {}).get("pairing")
        return Pairing(**note) if note else None

    @property
    def pairing(self) -> Pairing | None:
        """That of the weights which the run starts from."""
        return self.described_pairing if self.pipeline or self.weights else None

    @property
    def size(self) -> tuple[int, int] | None:
        """Of the pictures."""
        if not self.unet_config or not self.unet_config.get("sample_size"):
            return None
        height, width = as_pair(self.unet_config["sample_size"])
        return height * self.reduction, width * self.reduction

    @property
    def multiple(self) -> int:
        """Of which each side of the pictures must be one."""
        levels = len(self.unet_config.get("block_out_channels", range(4))) if self.unet_config else MIN_LEVELS
        return self.reduction * 2 ** (levels - 1)


def _check_given(config: TrainConfig, unet: UNet2DModel) -> None:
    if config.model or config.model_config_name_or_path or config.pretrained_model_name_or_path:
        raise InputError("unet and the config each choose the network; give one")
    if type(unet) is not UNet2DModel or not is_plain(unet):
        raise InputError(
            "unet must be a plain diffusers UNet2DModel, since a saved model cannot hold a subclass, hooks or adapters"
        )
    if not any(parameter.requires_grad for parameter in unet.parameters()):
        raise InputError("every parameter of unet is frozen, so there is nothing to train")


def keep_frozen(unet: UNet2DModel, given: UNet2DModel | None, checkpoint: Path | None) -> None:
    """Freeze what is frozen in the caller's network, or else what the checkpoint did not train."""
    if given is not None:
        frozen = {name for name, parameter in given.named_parameters() if not parameter.requires_grad}
    elif checkpoint:
        with safe_open(checkpoint / STATE_TENSORS, "pt") as state:
            stored = set(state.keys())
        frozen = {name for name, _ in unet.named_parameters() if f"weights/{name}" not in stored}
    else:
        return
    for name, parameter in unet.named_parameters():
        parameter.requires_grad_(name not in frozen)


def read_unet_config(config: TrainConfig) -> dict[str, Any]:
    name = str(config.model_config_name_or_path)
    subfolder = "unet" if os.path.isdir(os.path.join(name, "unet")) else None
    try:
        found = dict(UNet2DModel.load_config(name, subfolder=subfolder, cache_dir=config.cache_dir))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read the network config {name}: {first_line(error)}") from error
    return found
