"""The model for a new run's step 0: new, given, or pretrained."""

from typing import Any

import torch
from diffusers import UNet2DModel

from ....data.training_set import TrainingSet
from ....diffusion.schedules import MAX_BETA
from ....errors import InputError, flag
from ....models.classes import class_names, spare_row, with_classes, without_classes
from ....models.notes import KEY, write_note
from ....pipeline.pipeline import DDPMPipeline
from ....runtime.seeds import Purpose, addressed_seed
from ....scheduler import DDPMScheduler
from ....unet import create_unet, initialise
from ...config import TrainConfig
from ...recipes import default_network, default_process
from .pairs import pair
from .starting_point import StartingPoint

PAPER_STEPS = 1000
PAPER_BETAS = (1e-4, 0.02)
SCHEDULER_FLAGS = {
    "prediction_type": "prediction_type",
    "ddpm_num_steps": "num_train_timesteps",
    "ddpm_beta_schedule": "beta_schedule",
}


def new_model(
    config: TrainConfig, point: StartingPoint, data: TrainingSet, device: torch.device
) -> tuple[DDPMPipeline, str]:
    """A model for step 0, and the name of its network."""
    torch.manual_seed(addressed_seed(Purpose.WEIGHTS, config.seed or 0))
    channels = data.pictures.channels if point.autoencoder is None else point.autoencoder.config.latent_channels
    height, width = (side // point.reduction for side in data.pictures.size)
    is_latent = point.autoencoder is not None
    overrides: dict[str, Any] = {} if config.dropout is None else {"dropout": config.dropout}
    overrides["sample_size"] = height if height == width else (height, width)
    if point.pipeline:
        network = "pretrained"
        scheduler = _inherited_scheduler(config, point.pipeline.ddpm_scheduler)
        unet = UNet2DModel.from_config(point.pipeline.unet.config, **overrides)
        unet.load_state_dict(point.pipeline.unet.state_dict())
        write_note(unet, "published", None)
    else:
        preset = config.model or default_network(config.recipe, height * width, len(data.indices), device, is_latent)
        network = "custom" if point.unet_config else preset
        scheduler = _new_scheduler(config, network, clips=not is_latent)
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
