"""The model that a run starts from: new, pretrained, or a checkpoint's."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DModel
from torch import Tensor

from ....data.training_set import TrainingSet
from ....diffusion.schedules import MAX_BETA
from ....errors import InputError, first_line, flag
from ....models.autoencoder import reduction
from ....models.classes import class_names, spare_row, with_classes, without_classes
from ....models.execution.support import is_plain
from ....models.notes import KEY, write_note
from ....models.pairing import Pairing
from ....pipeline.loading import load_pipeline
from ....pipeline.pipeline import DDPMPipeline
from ....runtime.choices import CHANNEL_COUNTS
from ....runtime.seeds import Purpose, addressed_seed
from ....scheduler import DDPMScheduler
from ....unet import MIN_LEVELS, as_pair, create_unet, initialise
from ...config import TrainConfig
from ...recipes import default_network, default_process
from .latents import find_autoencoder
from .pairs import check_request, pair
from .unet_configs import check_unet_config

PAPER_STEPS = 1000
PAPER_BETAS = (1e-4, 0.02)
SCHEDULER_FLAGS = {
    "prediction_type": "prediction_type",
    "ddpm_num_steps": "num_train_timesteps",
    "ddpm_beta_schedule": "beta_schedule",
}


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
        return self.unet_config.get("in_channels", 3) - (
            self.described_pairing.channels if self.described_pairing else 0
        )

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


def freeze_like(unet: UNet2DModel, given: UNet2DModel) -> None:
    frozen = {name for name, parameter in given.named_parameters() if not parameter.requires_grad}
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


def new_model(
    config: TrainConfig, point: StartingPoint, data: TrainingSet, device: torch.device
) -> tuple[DDPMPipeline, str]:
    """A model for step 0, and the name of its network."""
    torch.manual_seed(addressed_seed(Purpose.WEIGHTS, config.seed or 0))
    channels = data.pictures.channels if point.autoencoder is None else point.autoencoder.config.latent_channels
    height, width = (side // point.reduction for side in data.pictures.size)
    overrides: dict[str, Any] = {} if config.dropout is None else {"dropout": config.dropout}
    overrides["sample_size"] = height if height == width else (height, width)
    if point.pipeline:
        network = "pretrained"
        scheduler = _inherited_scheduler(config, point.pipeline.ddpm_scheduler)
        unet = UNet2DModel.from_config(point.pipeline.unet.config, **overrides)
        unet.load_state_dict(point.pipeline.unet.state_dict())
        write_note(unet, "published", None)
    else:
        preset = config.model or default_network(config.recipe, height * width, len(data.indices), device)
        network = "custom" if point.unet_config else preset
        scheduler = _new_scheduler(config, network, clips=point.autoencoder is None)
        overrides |= {"in_channels": channels, "out_channels": channels * (1 + scheduler.diffusion.learns_variance)}
        unet = _custom_unet(point, overrides, len(scheduler)) if point.unet_config else create_unet(preset, **overrides)
    if config.class_conditional:
        unet = with_classes(unet, data.source.class_names)
    elif spare_row(unet) is not None:
        unet = without_classes(unet)
    elif class_names(unet):
        raise InputError(f"this network has a class embedding: add {flag('class_conditional')}")
    return pair(DDPMPipeline(unet, scheduler, point.autoencoder), config, data), network


def _custom_unet(point: StartingPoint, overrides: dict[str, Any], timesteps: int) -> UNet2DModel:
    """Another model gives its shape, and nothing of its history."""
    given = dict(point.unet_config or {})
    notes = given.pop(KEY, {})
    if notes.get("student") and point.weights:
        raise InputError("unet is a distilled student's, which cannot be fine-tuned as a diffusion model")
    names = notes.get("class_names")
    if names and not point.weights:
        overrides = overrides | {"num_class_embeds": None}
    if point.pairing:
        overrides = overrides | {"in_channels": given["in_channels"]}
    if given.get("time_embedding_type") == "learned":
        overrides = overrides | {"num_train_timesteps": timesteps}
    unet = UNet2DModel.from_config(given, **overrides)
    if not point.weights:
        return initialise(unet)
    for name, value in unet.state_dict().items():
        if value.shape != point.weights[name].shape:
            found = tuple(point.weights[name].shape)
            raise InputError(f"unet's {name} has shape {found}, but this run needs {tuple(value.shape)}")
    unet.load_state_dict(point.weights)
    write_note(unet, "class_names", names)
    if point.pairing:
        point.pairing.record(unet)
    return unet


def _inherited_scheduler(config: TrainConfig, base: DDPMScheduler) -> DDPMScheduler:
    check_process(config, base, "the pretrained model")
    variance = {"variance_type": config.variance_type} if config.variance_type else {}
    scheduler = DDPMScheduler.from_config(base.config, timestep_spacing="linspace", **variance)
    write_note(scheduler, "fast_sampler", None)
    return scheduler


def _new_scheduler(config: TrainConfig, network: str, clips: bool) -> DDPMScheduler:
    steps, schedule = config.ddpm_num_steps or PAPER_STEPS, config.ddpm_beta_schedule or "linear"
    # Unscaled, a shorter chain would stop well short of noise.
    start, end = (min(MAX_BETA, beta * PAPER_STEPS / steps) for beta in PAPER_BETAS)
    prediction_type, variance_type = default_process(config, network)
    # `linspace` is the one spacing that stock diffusers gets right at every step count.
    return DDPMScheduler(
        steps,
        start,
        end,
        schedule,
        variance_type=variance_type,
        clip_sample=clips,
        prediction_type=prediction_type,
        timestep_spacing="linspace",
    )


def check_process(config: TrainConfig, scheduler: DDPMScheduler, owner: str) -> None:
    """Trained weights mean nothing under another schedule or target."""
    for name, key in SCHEDULER_FLAGS.items():
        if getattr(config, name) not in (None, scheduler.config[key]):
            raise InputError(f"{flag(name)} is {getattr(config, name)}, but {owner} has {scheduler.config[key]}")
    if config.variance_type and config.variance_type.startswith("learned") != scheduler.diffusion.learns_variance:
        raise InputError(
            f"{flag('variance_type')} is {config.variance_type}, but {owner} has {scheduler.config.variance_type}"
        )
