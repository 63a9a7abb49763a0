"""The model that a run starts from: new, pretrained, or a checkpoint's."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import UNet2DModel

from ..classes import class_names, spare_row, with_classes, without_classes
from ..diffusion.schedules import MAX_BETA
from ..errors import InputError, first_line
from ..loading import load_pipeline
from ..notes import KEY, write_note
from ..pipeline import DDPMPipeline
from ..scheduler import DDPMScheduler
from ..seeds import Purpose, addressed_seed
from ..unet import MIN_LEVELS, check_size, create_unet, initialise
from .config import TrainConfig
from .corpus import Corpus
from .recipes import default_network, default_process
from .unet_configs import check_unet_config

PAPER_STEPS, PAPER_BETAS = 1000, (1e-4, 0.02)
SCHEDULER_FLAGS = {
    "prediction_type": "prediction_type",
    "ddpm_num_steps": "num_train_timesteps",
    "ddpm_beta_schedule": "beta_schedule",
}


@dataclass(frozen=True)
class Blueprint:
    """What is known of the network before the pictures are read: a whole model, a config, or nothing."""

    pipeline: DDPMPipeline | None = None
    unet_config: dict[str, Any] | None = None

    @classmethod
    def of(cls, config: TrainConfig, checkpoint: Path | None) -> "Blueprint":
        if origin := checkpoint or config.pretrained_model_name_or_path:
            pipeline = load_pipeline(origin, config.cache_dir, "cpu", config.allow_pickle)
            check_unet_config(dict(pipeline.unet.config), f"the model {origin}")
            return cls(pipeline, dict(pipeline.unet.config))
        if config.model_config_name_or_path:
            return cls(None, read_unet_config(config))
        return cls()

    @property
    def channels(self) -> int | None:
        return self.unet_config.get("in_channels", 3) if self.unet_config else None

    @property
    def size(self) -> Any:
        return self.unet_config.get("sample_size") if self.unet_config else None

    @property
    def levels(self) -> int:
        return len(self.unet_config.get("block_out_channels", range(4))) if self.unet_config else MIN_LEVELS

    def check_size(self, size: tuple[int, int]) -> None:
        check_size(size, self.levels)


def read_unet_config(config: TrainConfig) -> dict[str, Any]:
    name = str(config.model_config_name_or_path)
    subfolder = "unet" if os.path.isdir(os.path.join(name, "unet")) else None
    try:
        found = dict(UNet2DModel.load_config(name, subfolder=subfolder, cache_dir=config.cache_dir))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read the network config {name}: {first_line(error)}") from error
    check_unet_config(found, f"the network config {name}")
    return found


def new_model(
    config: TrainConfig, blueprint: Blueprint, corpus: Corpus, device: torch.device
) -> tuple[DDPMPipeline, str]:
    """A model for step 0, and the name of its network."""
    torch.manual_seed(addressed_seed(Purpose.WEIGHTS, config.seed or 0))
    channels, height, width = corpus.pictures.shape
    overrides: dict[str, Any] = {} if config.dropout is None else {"dropout": config.dropout}
    overrides["sample_size"] = height if height == width else (height, width)
    if blueprint.pipeline:
        network, base = "pretrained", blueprint.pipeline
        check_process(config, base.ddpm_scheduler, "the pretrained model")
        kept = {"variance_type": config.variance_type} if config.variance_type else {}
        scheduler = DDPMScheduler.from_config(base.ddpm_scheduler.config, timestep_spacing="linspace", **kept)
        write_note(scheduler, "fast_sampler", None)
        unet = UNet2DModel.from_config(base.unet.config, **overrides)
        unet.load_state_dict(base.unet.state_dict())
        write_note(unet, "published", None)
    else:
        network = (
            "custom"
            if blueprint.unet_config
            else config.model or default_network(config.recipe, height * width, len(corpus.members), device)
        )
        scheduler = _new_scheduler(config, network)
        overrides |= {"in_channels": channels, "out_channels": channels * (1 + scheduler.diffusion.learns_variance)}
        if blueprint.unet_config:
            # Another model's config gives its shape, and nothing of its history or its classes.
            shape = {key: value for key, value in blueprint.unet_config.items() if key != KEY}
            if blueprint.unet_config.get(KEY, {}).get("class_names"):
                overrides["num_class_embeds"] = None
            if shape.get("time_embedding_type") == "learned":
                overrides["num_train_timesteps"] = len(scheduler)
            unet = initialise(UNet2DModel.from_config(shape, **overrides))
        else:
            unet = create_unet(network, **overrides)
    if config.class_conditional:
        unet = with_classes(unet, corpus.source.class_names)
    elif spare_row(unet) is not None:
        unet = without_classes(unet)
    elif class_names(unet):
        raise InputError("this network has a class embedding: add --class_conditional")
    return DDPMPipeline(unet, scheduler), network


def _new_scheduler(config: TrainConfig, network: str) -> DDPMScheduler:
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
        prediction_type=prediction_type,
        timestep_spacing="linspace",
    )


def check_process(config: TrainConfig, scheduler: DDPMScheduler, owner: str) -> None:
    """Trained weights mean nothing under another schedule or target."""
    for flag, key in SCHEDULER_FLAGS.items():
        if getattr(config, flag) not in (None, scheduler.config[key]):
            raise InputError(f"--{flag} is {getattr(config, flag)}, but {owner} has {scheduler.config[key]}")
    if config.variance_type and config.variance_type.startswith("learned") != scheduler.diffusion.learns_variance:
        raise InputError(f"--variance_type is {config.variance_type}, but {owner} has {scheduler.config.variance_type}")
