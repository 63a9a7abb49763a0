"""The model that a run starts from: new, given, pretrained or resumed."""

import inspect
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DModel
from safetensors import safe_open
from torch import Tensor

from ..config.training import TrainConfig
from ..data.rows import evenly_spaced
from ..data.training_set import TrainingSet
from ..diffusion.schedules import MAX_BETA
from ..errors import InputError, first_line, flag
from ..models.autoencoder import reduction
from ..models.classes import class_names, spare_row, with_classes, without_classes
from ..models.execution.support import is_plain
from ..models.info import KEY, ModelInfo, update_info
from ..models.pairing import GIVEN, Pairing, resized, with_pairing
from ..pipeline.loading import load_pipeline
from ..pipeline.pipeline import DDPMPipeline
from ..runs.names import STATE_TENSORS
from ..runtime.seeds import Purpose, addressed_seed
from ..scheduler import DDPMScheduler
from ..unet import MIN_LEVELS, as_pair, check_size, create_unet, initialise
from .latents import SPREAD, find_autoencoder
from .recipes import default_network, default_process


@dataclass(frozen=True)
class StartingPoint:
    """What is known of the network before the pictures are read: a whole model, a config and weights, or less."""

    pipeline: DDPMPipeline | None = None
    unet_config: dict[str, Any] | None = None
    weights: dict[str, Tensor] | None = None
    autoencoder: AutoencoderKL | None = None
    given: UNet2DModel | None = None  # by a caller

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
        start = cls(pipeline, described, weights, find_autoencoder(config, pipeline), unet)
        _check_pairing(config, start.pairing, start.autoencoder is not None, checkpoint is not None)
        if described is not None:
            check_unet_config(described, name)
        return start

    @property
    def reduction(self) -> int:
        """How many pixels one of the network's covers along each side."""
        return 1 if self.autoencoder is None else reduction(self.autoencoder)

    @property
    def channels(self) -> int | None:
        """The pictures' channels, if the network fixes them."""
        if self.autoencoder is not None:
            return self.autoencoder.config.in_channels
        if not self.unet_config:
            return None
        pairing = self.described_pairing
        return self.unet_config.get("in_channels", 3) - (pairing.channels if pairing else 0)

    @property
    def described_pairing(self) -> Pairing | None:
        return ModelInfo.from_config(self.unet_config or {}).pairing

    @property
    def pairing(self) -> Pairing | None:
        """The pairing of the weights that the run starts from."""
        return self.described_pairing if self.pipeline or self.weights else None

    @property
    def size(self) -> tuple[int, int] | None:
        """The pictures' size, if the network fixes it."""
        if not self.unet_config or not self.unet_config.get("sample_size"):
            return None
        height, width = as_pair(self.unet_config["sample_size"])
        return height * self.reduction, width * self.reduction

    @property
    def multiple(self) -> int:
        """What each side of the pictures must be a multiple of."""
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


def _check_pairing(config: TrainConfig, known: Pairing | None, is_latent: bool, is_resumed: bool) -> None:
    """Refuse conditions that do not fit the model which the run goes on from, whose pairing is `known`."""
    kind, given = config.pairing_kind, f"{flag('condition_dir')} or {flag('condition_column')}"
    if kind and is_latent:
        raise InputError(f"paired pictures do not work on latents; leave out {flag('latent')}")
    if known and kind != known.kind:
        way = given if known.kind == GIVEN else flag("condition_from", known.kind)
        raise InputError(f"the model is paired, and needs {way}")
    if kind and is_resumed and not known:
        raise InputError(f"cannot resume with {flag('condition_from')}, {given}: the checkpoint has no condition")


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
        return dict(UNet2DModel.load_config(name, subfolder=subfolder, cache_dir=config.cache_dir))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read the network config {name}: {first_line(error)}") from error


SURVEYED_CROPS = 256
MAX_GAIN = 20
PAPER_STEPS = 1000
PAPER_BETAS = (1e-4, 0.02)
SCHEDULER_FLAGS = {
    "prediction_type": "prediction_type",
    "ddpm_num_steps": "num_train_timesteps",
    "ddpm_beta_schedule": "beta_schedule",
}


def new_model(
    config: TrainConfig, start: StartingPoint, data: TrainingSet, device: torch.device
) -> tuple[DDPMPipeline, str]:
    """Make a model for step 0, and name its network."""
    torch.manual_seed(addressed_seed(Purpose.WEIGHTS, config.seed or 0))
    channels = data.pictures.channels if start.autoencoder is None else start.autoencoder.config.latent_channels
    height, width = (side // start.reduction for side in data.pictures.size)
    is_latent = start.autoencoder is not None
    overrides: dict[str, Any] = {} if config.dropout is None else {"dropout": config.dropout}
    overrides["sample_size"] = height if height == width else (height, width)
    if start.pipeline:
        network = "pretrained"
        scheduler = _inherited_scheduler(config, start.pipeline)
        unet = UNet2DModel.from_config(start.pipeline.unet.config, **overrides)
        unet.load_state_dict(start.pipeline.unet.state_dict())
        update_info(unet, published=None)
    else:
        is_upscaler = data.source.view.window is not None
        pictures = 0 if is_upscaler else len(data.indices)  # it runs on millions of pixels, so it should be small
        preset = config.model or default_network(config.recipe, height * width, pictures, device, is_latent)
        network = "custom" if start.unet_config else preset
        scheduler = _new_scheduler(config, network, is_latent, is_upscaler)
        overrides |= {"add_attention": False} if is_upscaler and not start.unet_config else {}
        overrides |= {"in_channels": channels, "out_channels": channels * (1 + scheduler.diffusion.learns_variance)}
        unet = _custom_unet(start, overrides, len(scheduler)) if start.unet_config else create_unet(preset, **overrides)
    if config.class_conditional:
        unet = with_classes(unet, data.source.class_names)
    elif spare_row(unet) is not None:
        unet = without_classes(unet)
    elif class_names(unet):
        raise InputError(f"this network has a class embedding: add {flag('class_conditional')}")
    return _with_pairing(DDPMPipeline(unet, scheduler, start.autoencoder), config, data), network


def _custom_unet(start: StartingPoint, overrides: dict[str, Any], timesteps: int) -> UNet2DModel:
    """Build the network of a given config or `unet`. Another model gives its shape, and nothing of its history."""
    given = dict(start.unet_config or {})
    info = ModelInfo.from_config(given)
    given.pop(KEY, None)
    if info.student and start.weights:
        raise InputError("unet is a distilled student's, which cannot be fine-tuned as a diffusion model")
    if info.class_names and not start.weights:
        overrides = overrides | {"num_class_embeds": None}
    if start.pairing:
        overrides = overrides | {"in_channels": given["in_channels"]}
    if given.get("time_embedding_type") == "learned":
        overrides = overrides | {"num_train_timesteps": timesteps}
    unet = UNet2DModel.from_config(given, **overrides)
    if not start.weights:
        return initialise(unet)
    for name, value in unet.state_dict().items():
        if value.shape != start.weights[name].shape:
            found = tuple(start.weights[name].shape)
            raise InputError(f"unet's {name} has shape {found}, but this run needs {tuple(value.shape)}")
    unet.load_state_dict(start.weights)
    update_info(unet, class_names=info.class_names, pairing=start.pairing)
    return unet


def _with_pairing(pipeline: DDPMPipeline, config: TrainConfig, data: TrainingSet) -> DDPMPipeline:
    """Give a new run's model the condition that the config asks for."""
    pairing, pictures = data.source.pairing, data.pictures
    if pairing is None:
        return pipeline
    if pairing.kind == "grey" and (pictures.channels == 1 or pictures.has_bands):
        raise InputError(f"{flag('condition_from', 'grey')} needs colour pictures, but these are grey or have bands")
    pairing = replace(pairing, can_be_dropped=bool(config.label_dropout))
    unet = pipeline.unet
    if not pipeline.pairing:
        if data.conditions:
            pairing = replace(pairing, channels=data.conditions.channels, ranges=data.conditions.ranges)
        else:
            pairing = replace(pairing, channels=1 if pairing.kind == "grey" else pictures.channels)
        if pairing.window:
            pairing = replace(pairing, gain=_gain(pairing, data))
        unet = with_pairing(unet, pairing)
    update_info(unet, pairing=pairing)
    return pipeline.with_parts(unet=unet)


def _gain(pairing: Pairing, data: TrainingSet) -> float:
    """Return what gives the difference from the bicubic enlargement the usual spread of pictures."""
    if pairing.channels != data.pictures.channels:
        raise InputError(
            f"the conditions are {pairing.factor} times smaller, as for enlarging, but have other channels than the "
            "pictures. Give both sides the same channels, or for a translation the same size"
        )
    indices = data.indices[evenly_spaced(len(data.indices), SURVEYED_CROPS)]
    crops = data.pictures.batch(indices)
    difference = crops - resized(data.conditions_of(pairing, indices), crops.shape[2:])
    return float(f"{min(MAX_GAIN, SPREAD / max(float(difference.square().mean().sqrt()), 1e-6)):.3g}")


def _inherited_scheduler(config: TrainConfig, model: DDPMPipeline) -> DDPMScheduler:
    base, spacing = model.ddpm_scheduler, "trailing" if model.is_upscaler else "linspace"
    check_process(config, base, "the pretrained model")
    variance = {"variance_type": config.variance_type} if config.variance_type else {}
    scheduler = DDPMScheduler.from_config(base.config, timestep_spacing=spacing, **variance)
    scheduler.register_to_config(**{KEY: {}})  # its fitted sampler was for the old weights
    return scheduler


def _new_scheduler(config: TrainConfig, network: str, is_latent: bool, is_upscaler: bool) -> DDPMScheduler:
    steps, schedule = config.ddpm_num_steps or PAPER_STEPS, config.ddpm_beta_schedule or "linear"
    # Unscaled, a shorter chain would stop well short of noise.
    start, end = (min(MAX_BETA, beta * PAPER_STEPS / steps) for beta in PAPER_BETAS)
    prediction_type, variance_type = default_process(config, network)
    # `linspace` is the one spacing that stock diffusers gets right at every step count. `trailing` works at one step.
    return DDPMScheduler(
        steps,
        start,
        end,
        schedule,
        variance_type=variance_type,
        clip_sample=not (is_latent or is_upscaler),
        prediction_type=prediction_type,
        timestep_spacing="trailing" if is_upscaler else "linspace",
    )


def check_process(config: TrainConfig, scheduler: DDPMScheduler, owner: str) -> None:
    """Refuse another schedule or target, under which trained weights mean nothing."""
    for name, key in SCHEDULER_FLAGS.items():
        if getattr(config, name) not in (None, scheduler.config[key]):
            raise InputError(f"{flag(name)} is {getattr(config, name)}, but {owner} has {scheduler.config[key]}")
    if config.variance_type and config.variance_type.startswith("learned") != scheduler.diffusion.learns_variance:
        raise InputError(
            f"{flag('variance_type')} is {config.variance_type}, but {owner} has {scheduler.config.variance_type}"
        )


_ARGUMENTS = {name: spec.default for name, spec in inspect.signature(UNet2DModel.__init__).parameters.items()}


def check_unet_config(config: dict[str, Any], name: str) -> None:
    """Refuse a hand-written network config that cannot work, before anything is done with it."""
    try:
        _check(config)
    except InputError as error:
        raise InputError(f"{name} cannot be used: {error}") from error
    except Exception as error:  # diffusers and PyTorch complain in many ways
        raise InputError(f"{name} does not make a working UNet2DModel: {first_line(error)}") from error


def _check(given: dict[str, Any]) -> None:
    kind = str(given.get("_class_name", "UNet2DModel"))
    if kind != "UNet2DModel":
        hint = "; name the model's folder or its unet/config.json" if kind.endswith("Pipeline") else ""
        raise InputError(f"it describes a {kind}, not a UNet2DModel{hint}")
    # What diffusers wrote may hold its own extras, such as an EMA's settings.
    unknown = [key for key in given if key not in _ARGUMENTS and not key.startswith("_")]
    if unknown and not {"_diffusers_version", "_use_default_values", "_name_or_path"} & given.keys():
        raise InputError(f"UNet2DModel has no setting {unknown[0]!r}")
    config = _ARGUMENTS | given
    widths, groups = config["block_out_channels"], config["norm_num_groups"]
    for key in ("down_block_types", "up_block_types"):
        if len(config[key]) != len(widths):
            raise InputError(f"block_out_channels has {len(widths)} levels, but {key} has {len(config[key])}")
    if uneven := [width for width in widths if groups and width % groups]:
        raise InputError(f"norm_num_groups is {groups}, which does not divide the width {uneven[0]}")
    if config["class_embed_type"] is not None:
        raise InputError(f"class_embed_type must be null; {flag('class_conditional')} adds the class embedding")
    if config["sample_size"] is not None:
        check_size(as_pair(config["sample_size"]), 1)
    if config["time_embedding_type"] not in ("positional", "learned"):
        raise InputError(f"time_embedding_type {config['time_embedding_type']!r} does not take DDPM's timesteps")
    with torch.device("meta"):  # shapes only
        unet = UNet2DModel.from_config(given, num_class_embeds=None, num_train_timesteps=1)
        side = 2 ** len(widths)
        unet(torch.empty(1, config["in_channels"], side, side), torch.zeros(1, dtype=torch.long))
