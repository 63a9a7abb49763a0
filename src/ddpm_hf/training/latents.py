"""Setting a run up on an autoencoder's latents."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from diffusers import AutoencoderKL

from ..config.training import AUTOENCODER, TrainConfig
from ..data.cache import Pictures
from ..data.latents import Latents
from ..data.training_set import TrainingSet
from ..errors import InputError, flag
from ..hub.card import CardText
from ..hub.export import Origin
from ..models import autoencoder
from ..models.augmentation import views_after
from ..models.execution import fingerprint
from ..models.info import AutoencoderInfo, update_info
from ..pipeline.pipeline import DDPMPipeline
from ..runs.names import README
from ..runtime.devices import bf16_or_fp32
from .run import Run

DEFAULT_SIDE = 128
# Latents are scaled to about the spread of photographs' pixels, which the schedule and the recipes were made for.
SPREAD = 0.5


def find_autoencoder(config: TrainConfig, model: DDPMPipeline | None) -> AutoencoderKL | None:
    """Return the autoencoder of the `model` that the run goes on from, or else any that the config asks for."""
    is_asked = bool(config.latent or config.autoencoder)
    if model and is_asked != model.is_latent and (is_asked or config.latent is False):
        space = "latents" if model.is_latent else "pixels"
        raise InputError(f"{flag('latent', is_asked)} does not fit the model, which was trained on {space}")
    found = model.vqvae if model else None
    if config.autoencoder or (is_asked and not model):
        named = autoencoder.load_autoencoder(config.autoencoder or AUTOENCODER, config.cache_dir, config.allow_pickle)
        if found is not None and fingerprint(named) != fingerprint(found):
            raise InputError(f"{flag('autoencoder')} is not the one that the model was trained with")
        found = named if found is None else found
    if found is not None and not config.center_crop:
        raise InputError(f"latents are encoded once, so {flag('center_crop', False)} cannot work with them")
    return found


def credit_autoencoder(config: TrainConfig, pipeline: DDPMPipeline) -> None:
    """Record the autoencoder's name and licence, for the card."""
    name = str(config.autoencoder or AUTOENCODER)
    hub_id, card = None, None
    if not os.path.isdir(name):
        hub_id, card = name, Origin.of(name, config.cache_dir).card
    elif all(Path(name, file).is_file() for file in ("config.json", README)):
        card = CardText.read(Path(name, README))
    update_info(pipeline.unet, autoencoder=AutoencoderInfo(hub_id, card.metadata.get("license") if card else None))


def with_latents(data: TrainingSet, pipeline: DDPMPipeline, run: Run[TrainConfig], is_new: bool) -> TrainingSet:
    """Encode the data. A new model also takes its latents' scale from the data."""
    config, device = run.config, run.processes.device
    model = pipeline.components["vqvae"]
    identity = f"{fingerprint(model)} {bf16_or_fp32(device)}"
    model.to(device)

    def encode(x: torch.Tensor) -> torch.Tensor:
        return autoencoder.encode(model, x.to(device)).cpu()

    def encoded(pictures: Pictures) -> Latents:
        return Latents(pictures, encode, identity, pipeline.sample_shape, config.cache_dir)

    latents = encoded(data.pictures)
    held_out = latents if data.held_out is data.pictures else encoded(data.held_out)
    seen = run.resumed.get("seen", 0)
    latents.grow(views_in_use(config, max(0, seen - config.pictures_per_step), len(data.indices)))
    if is_new:
        model.register_to_config(scaling_factor=float(f"{SPREAD / max(latents.spread(), 1e-6):.3g}"))
    latents.scale = held_out.scale = model.config.scaling_factor
    return replace(data, latents=latents, held_out_latents=held_out)


def views_in_use(config: TrainConfig, seen: int, pictures: int) -> float:
    """Return how many views of each picture a step draws from, after `seen` draws."""
    return max(1 + config.random_flip, views_after(seen / pictures, pictures) if config.augment else 1)
