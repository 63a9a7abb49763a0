"""`train`: from a config, and perhaps a checkpoint, to a task that has passed every check."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from diffusers import UNet2DModel

from ....data.cache import DEFAULT_SIDE, choose_size
from ....data.report import describe
from ....data.sources import given_data, open_source
from ....data.training_set import TrainingSet, load_training_set, with_conditions
from ....errors import InputError, flag
from ....hub.origin import Origin
from ....images import Encoding
from ....images.ranges import Ranges
from ....models.execution import fingerprint
from ....models.notes import read_note, write_note
from ....models.verdict import record_sources, uncleared_sources, verdict_of
from ....pipeline.loading import resolve_model
from ....pipeline.pipeline import DDPMPipeline
from ....unet import check_size
from ... import facts
from ...callbacks.base import TrainCallback
from ...config import TrainConfig
from ...recipes import Recipe, Situation, default_recipe
from ...run import Start, TrainResult, run_task
from ...settings import LENGTHS, decide, describe_length, settle_resumed
from . import latents, resuming
from .models import new_model
from .settings import DenoisingSettings
from .starting_point import StartingPoint, keep_frozen
from .task import DenoisingTask, Loss

logger = logging.getLogger(__name__)


def train(
    config: TrainConfig,
    dataset: Any = None,
    unet: UNet2DModel | None = None,
    loss: Loss | None = None,
    callbacks: Sequence[TrainCallback] | None = None,
) -> TrainResult:
    """Train, export to `config.output_dir`, and push if asked. Under `accelerate launch`, call it in every process.

    Args:
        config: The settings of the run.
        dataset: The pictures, if the config names none. It may be a `datasets.Dataset` or `IterableDataset`, a torch
            Dataset, a list of PIL images, an array (N, H, W), (N, H, W, C) or (N, C, H, W), or a dict of such splits.
            An item is a picture, a (picture, label) pair or a dict of columns. Each is read once.
        unet: The network to start from, weights included. A copy is trained, and frozen parameters stay frozen.
        loss: `loss(network, images, conditioning)`, in place of the config's. `images` is (B, C, H, W) in [-1, 1].
            It calls `network(x_t, t, conditioning)`, may use `network.scheduler`, and returns a tensor whose mean is
            minimised. Draws from torch's default generator repeat exactly on a resume.
        callbacks: `TrainCallback`s, which run after ours.

    Returns:
        A `TrainResult`.
    """
    if loss is not None and (config.loss is not None or not callable(loss)):
        raise InputError("loss takes a function, in place of the config's loss; name one of ours in the config")
    set_up = partial(_set_up, dataset=dataset, unet=unet, loss=loss)
    return run_task(config, DenoisingSettings, set_up, config.pretrained_model_name_or_path, callbacks or ())


def _set_up(start: Start[TrainConfig], dataset: Any, unet: UNet2DModel | None, loss: Loss | None) -> DenoisingTask:
    config, earlier, device = start.config, start.earlier, start.processes.device
    if earlier:
        resuming.check_same_task(earlier, has_own_loss=loss is not None)
    point = StartingPoint.of(config, start.checkpoint, unet)
    if earlier and (pipeline := point.pipeline):
        resuming.check_same_model(config, unet, pipeline, earlier)
        data = _read_pictures(config, dataset, point, pipeline.encoding.ranges)
        resuming.check_same_data(data, pipeline, earlier["data"])
        network = earlier["settings"]["network"]
    else:
        data = _read_pictures(config, dataset, point, None)
        pipeline, network = new_model(config, point, data, device)
    keep_frozen(pipeline.unet, unet, start.checkpoint)

    settings = _decide(start, pipeline, data, network, has_own_loss=loss is not None)
    if earlier:
        settings = settle_resumed(settings, earlier)
    else:
        _record_start(config, settings, data, pipeline)
        base = point.pipeline.unet if point.pipeline else unet
        inherited = [] if base is None else uncleared_sources(base, verdict_of(base, None, any_guide=True))
        record_sources(pipeline.unet, inherited)
    is_new = point.pipeline is None
    if is_new and pipeline.is_latent:
        latents.credit_autoencoder(config, pipeline)
    if not earlier or settings.progress(earlier["step"], earlier["seconds"]) < 1:
        converted = pipeline.encoding.converted if earlier else bool(config.channels or point.channels)
        _record(pipeline, settings, data, converted)
        facts.record_settings(pipeline, settings, device)
        _announce(start, pipeline, data, settings)
    if pipeline.is_latent:
        data = latents.with_latents(data, pipeline, settings.random_flip, is_new, config, device)
    return DenoisingTask(pipeline, settings, device, data, loss, [config.model_config_name_or_path])


def _read_pictures(config: TrainConfig, dataset: Any, point: StartingPoint, known: Ranges | None) -> TrainingSet:
    source = open_source(config, need_labels=bool(config.class_conditional), given=given_data(dataset))
    side = DEFAULT_SIDE if point.autoencoder is None else latents.DEFAULT_SIDE
    size = config.size or point.size or choose_size(source, config, point.multiple, side)
    check_size(size, point.multiple)
    is_fixed = point.pipeline or point.weights or point.autoencoder is not None
    if is_fixed and config.channels not in (None, point.channels):
        raise InputError(f"{flag('channels')} is {config.channels}, but the model has {point.channels}")
    data = load_training_set(source, config, size, config.channels or point.channels, config.recipe != "paper", known)
    data = with_conditions(data, config, point.pairing)
    for line in describe(source, data.pictures):
        logger.info("%s", line)
    return data


def _decide(
    start: Start[TrainConfig], pipeline: DDPMPipeline, data: TrainingSet, network: str, has_own_loss: bool
) -> DenoisingSettings:
    config = start.config
    situation = Situation(
        network=network,
        width=pipeline.unet.config.block_out_channels[0],
        pixels=math.prod(pipeline.sample_shape[1:]),
        pictures=len(data.indices),
        prediction_type=pipeline.diffusion.prediction_type,
        learns_variance=pipeline.diffusion.learns_variance,
        fine_tunes=network == "pretrained",
        processes=start.processes.count,
        device=start.processes.device,
        is_latent=pipeline.is_latent,
    )
    defaults = asdict(default_recipe(config, situation)) | {"network": network, "has_own_loss": has_own_loss}
    before = start.earlier.get("settings", {})
    defaults["ema_exponent"] = before.get("ema_exponent") or defaults["ema_exponent"]
    defaults["has_default_dropout"] = before.get("has_default_dropout", config.dropout is None)
    defaults["has_default_length"] = not start.is_length_given and before.get("has_default_length", True)
    settings = decide(DenoisingSettings, config, start.processes, defaults)
    if config.num_epochs and not config.max_train_steps:
        steps = math.ceil(config.num_epochs * situation.pictures / settings.pictures_per_step)
        return replace(settings, max_train_steps=steps)
    return settings


def _record_start(config: TrainConfig, settings: DenoisingSettings, data: TrainingSet, pipeline: DDPMPipeline) -> None:
    """A new run's id, and what it owes to a pretrained model."""
    recipe = {name: getattr(settings, name) for name in Recipe.__annotations__ if name not in LENGTHS}
    run = facts.run_id(data.pictures.digest, fingerprint(pipeline.unet), pipeline.class_names, settings.seed, recipe)
    owed = {}
    if config.pretrained_model_name_or_path:
        origin = Origin.of(resolve_model(config.pretrained_model_name_or_path), config.cache_dir)
        owed = origin.facts_for_derived_model(read_note(pipeline.unet, "training") or {})
    write_note(pipeline.unet, "training", None)
    facts.update_facts(pipeline, run=run, **owed)


def _record(pipeline: DDPMPipeline, settings: DenoisingSettings, data: TrainingSet, converted: bool) -> None:
    facts.update_facts(
        pipeline,
        data=data.source.hub_id,
        dataset_id=data.source.hub_id,
        pictures=len(data.indices),
        flips=settings.random_flip,
        data_digest=data.pictures.digest[:8] if data.held_out is data.pictures and len(data.held_out_indices) else None,
        recipe=settings.recipe,
        loss="its author's own" if settings.has_own_loss else settings.loss,
    )
    if settings.data_credit:
        facts.update_facts(pipeline, credit=settings.data_credit)
    if note := read_note(pipeline.unet, "autoencoder"):
        write_note(pipeline.unet, "autoencoder", note | {"picture_shape": list(pipeline.picture_shape)})
    resized = data.source.usual_size != data.pictures.size
    Encoding(data.pictures.ranges, settings.preserve_input_precision, resized, converted).record(pipeline.unet)
    if settings.class_conditional:
        write_note(pipeline.unet, "no_class_trained", settings.label_dropout > 0)


def _announce(
    start: Start[TrainConfig], pipeline: DDPMPipeline, data: TrainingSet, settings: DenoisingSettings
) -> None:
    held_out = len(data.held_out_indices)
    origin = data.source.held_out.split if data.source.held_out else "the training pictures"
    if start.checkpoint:
        logger.info("Resuming from %s", start.checkpoint)
    logger.info("Held out: %s", f"{held_out} from {origin}" if held_out else "none, so there is no held-out loss")
    logger.info(
        f"Model: {settings.network}, {pipeline.unet.num_parameters():,} parameters, predicting "
        f"{pipeline.diffusion.prediction_type}, in {settings.precision} on {settings.processes} x "
        f"{start.processes.device.type}{', on latents' * pipeline.is_latent}"
    )
    logger.info(
        f"Recipe: {settings.recipe} ({settings.optimizer} at {settings.learning_rate:g}, "
        f"{'your' if settings.has_own_loss else settings.loss} loss), batch {settings.pictures_per_step}, "
        f"for {describe_length(settings)}"
    )
