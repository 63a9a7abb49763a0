"""`train`: from a config to a trained, exported model. `examples/train.py` takes the same steps."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from accelerate import Accelerator
from diffusers import UNet2DModel

from ..config.training import TrainConfig
from ..data.cache import DEFAULT_SIDE, choose_size
from ..data.report import describe
from ..data.sources import given_data, open_source
from ..data.training_set import TrainingSet, load_training_set, with_conditions
from ..errors import InputError, flag
from ..hub.export import Origin
from ..images import Encoding
from ..models.execution import fingerprint
from ..models.info import Training, update_info, update_training
from ..models.verdict import uncleared_sources
from ..pipeline.loading import resolve_model
from ..pipeline.pipeline import DDPMPipeline
from ..unet import check_size
from . import latents
from .callbacks import TrainCallback
from .clustering import with_clusters
from .denoising import DenoisingTask, Loss
from .initial_model import StartingPoint, keep_frozen, new_model
from .recipes import default_process, training_recipe
from .resuming import check_same_data, check_same_model
from .run import Run, TrainResult, open_run, run_id
from .trainer import Trainer

logger = logging.getLogger(__name__)

# Beside its data, first weights and seed, these make a run another run, which a push will not replace unasked.
RUN_ID_FLAGS = (
    *("optimizer", "learning_rate", "lr_scheduler", "lr_warmup_steps", "adam_beta2", "ema_max_decay"),
    *("train_batch_size", "random_flip", "augment", "autoguidance", "loss", "ema_exponent"),
)


def train(
    config: TrainConfig,
    dataset: Any = None,
    unet: UNet2DModel | None = None,
    loss: Loss | None = None,
    callbacks: Sequence[TrainCallback] | None = None,
    accelerator: Accelerator | None = None,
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
        callbacks: `TrainCallback`s, which watch the run.
        accelerator: Your own `Accelerator`. Its precision, accumulation and trackers count as flags that were given.

    Returns:
        A `TrainResult`.
    """
    with open_run(config, accelerator) as run:
        start = load_start(run, unet)
        data = load_data(run, start, dataset)
        pipeline = load_model(run, start, data)
        return fit(run, start, data, pipeline, loss, callbacks)


def load_start(run: Run[TrainConfig], unet: UNet2DModel | None) -> StartingPoint:
    """Load what the network starts from: a checkpoint, a model to fine-tune, `unet`, a config, or nothing."""
    start = StartingPoint.of(run.config, run.checkpoint, unet)
    if run.resumed:
        check_same_model(run.config, start, unet)
    return start


def load_data(run: Run[TrainConfig], start: StartingPoint, dataset: Any) -> TrainingSet:
    """Decode `dataset`, or else the data that the config names, at the size that the network needs."""
    config = run.config
    is_trained = bool(start.pipeline or start.weights)
    # A few steps from pure noise need a network that predicts v or the picture.
    may_crop = not is_trained and default_process(config, "")[0] in ("v_prediction", "sample")
    of_model: dict[str, Any] = {"channels": start.channels if is_trained else None, "pairing": start.pairing}
    source = open_source(config, config.class_conditional, given=given_data(dataset), may_crop=may_crop, **of_model)
    side = DEFAULT_SIDE if start.autoencoder is None else latents.DEFAULT_SIDE
    size = config.size or start.size or choose_size(source, config, start.multiple, side)
    check_size(size, math.lcm(start.multiple, source.pairing.factor if source.pairing else 1))
    if (is_trained or start.autoencoder is not None) and config.channels not in (None, start.channels):
        raise InputError(f"{flag('channels')} is {config.channels}, but the model has {start.channels}")
    ranges = start.pipeline.encoding.ranges if start.pipeline and run.resumed else None
    data = load_training_set(source, config, size, config.channels or start.channels, config.recipe != "paper", ranges)
    data = with_conditions(data, config)
    for line in describe(source, data.pictures):
        logger.info("%s", line)
    return data


def load_model(run: Run[TrainConfig], start: StartingPoint, data: TrainingSet) -> DDPMPipeline:
    """Return the checkpoint's network and scheduler, or else those of step 0."""
    if run.resumed and start.pipeline:
        pipeline = start.pipeline
        check_same_data(data, pipeline, run.resumed["data"])
    else:
        pipeline, network = new_model(run.config, start, data, run.processes.device)
        run.config = replace(run.config, network=network)
    keep_frozen(pipeline.unet, start.given, run.checkpoint)
    return pipeline


def fit(
    run: Run[TrainConfig],
    start: StartingPoint,
    data: TrainingSet,
    pipeline: DDPMPipeline,
    loss: Loss | None,
    callbacks: Sequence[TrainCallback] | None,
) -> TrainResult:
    """Train `pipeline` on `data` to the end of the run, export it, and push it if that was asked for."""
    if loss is not None and (run.given.loss is not None or not callable(loss)):
        raise InputError("loss takes a function, in place of the config's loss; name one of ours in the config")
    if loss is None and run.config.has_own_loss:
        raise InputError("cannot resume: the run has a loss of your own; pass it to ddpm_hf.train again")
    _apply_recipe(run, pipeline, data, has_own_loss=loss is not None)
    if not run.resumed:
        _record_origin(run.config, pipeline, data, start.pipeline.unet if start.pipeline else start.given)
    if run.has_steps_left:
        _record_settings(run, pipeline, data, start)
        _announce(run, pipeline, data)
    if run.config.clusters:
        data = with_clusters(data, pipeline, run)
    if pipeline.is_latent:
        data = latents.with_latents(data, pipeline, run, is_new=start.pipeline is None)
    task = DenoisingTask(pipeline, run, data, loss)
    return Trainer(run, task, callbacks or ()).train()


def _apply_recipe(run: Run[TrainConfig], pipeline: DDPMPipeline, data: TrainingSet, has_own_loss: bool) -> None:
    config, pictures = run.config, len(data.indices)
    recipe = training_recipe(config, pipeline, pictures, run.processes.device)
    if config.num_epochs and not config.max_train_steps:
        batch = (config.train_batch_size or recipe["train_batch_size"]) * config.passes
        config = replace(config, max_train_steps=math.ceil(config.num_epochs * pictures / batch))
    run.config = replace(config, has_own_loss=has_own_loss)
    run.apply_recipe(recipe | {"has_default_dropout": config.dropout is None})


def _record_origin(config: TrainConfig, pipeline: DDPMPipeline, data: TrainingSet, base: UNet2DModel | None) -> None:
    """Start a new run's history with its id, and with what it owes to the network `base` that it starts from."""
    recipe = {name: getattr(config, name) for name in RUN_ID_FLAGS} | ({"clusters": True} if config.clusters else {})
    run = run_id(data.pictures.digest, fingerprint(pipeline.unet), pipeline.class_names, config.seed, recipe)
    owed = {}
    if config.pretrained_model_name_or_path:
        origin = Origin.of(resolve_model(config.pretrained_model_name_or_path), config.cache_dir)
        owed = origin.metadata_for_derived_model(pipeline.info.history)
    elif pipeline.is_latent:
        latents.credit_autoencoder(config, pipeline)
    sources = [] if base is None else uncleared_sources(base)
    update_info(pipeline.unet, training=Training(run=run, sources=sources, **owed))


def _record_settings(run: Run[TrainConfig], pipeline: DDPMPipeline, data: TrainingSet, start: StartingPoint) -> None:
    """Note in the model how it is trained, and how its pictures were read."""
    config, pictures, unet = run.config, data.pictures, pipeline.unet
    run.record_settings(pipeline)
    update_training(
        unet,
        dataset_id=data.source.hub_id,
        pictures=len(data.indices),
        flips=config.random_flip,
        withheld=" ".join(pictures.short_hashes(data.held_out_indices)) if data.held_out is pictures else None,
        center_crop=config.center_crop,
        recipe=config.recipe,
        loss="its author's own" if config.has_own_loss else config.loss,
        credit=config.data_credit or pipeline.info.history.credit,
    )
    resized = data.source.usual_size != pictures.size
    converted = pipeline.encoding.converted if run.resumed else bool(config.channels or start.channels)
    update_info(unet, pictures=Encoding(pictures.ranges, config.preserve_input_precision, resized, converted))
    if autoencoder := pipeline.info.autoencoder:
        update_info(unet, autoencoder=replace(autoencoder, picture_shape=list(pipeline.picture_shape)))
    if config.class_conditional:
        update_info(unet, no_class_trained=config.label_dropout > 0)


def _announce(run: Run[TrainConfig], pipeline: DDPMPipeline, data: TrainingSet) -> None:
    config, held_out = run.config, len(data.held_out_indices)
    origin = data.source.held_out.split if data.source.held_out else "the training pictures"
    if run.checkpoint:
        logger.info("Resuming from %s", run.checkpoint)
    logger.info("Held out: %s", f"{held_out} from {origin}" if held_out else "none, so there is no held-out loss")
    logger.info(
        f"Model: {config.network}, {pipeline.unet.num_parameters():,} parameters, predicting "
        f"{pipeline.diffusion.prediction_type}, in {config.precision} on {config.processes} x "
        f"{run.processes.device.type}{', on latents' * pipeline.is_latent}"
    )
    logger.info(
        f"Recipe: {config.recipe} ({config.optimizer} at {config.learning_rate:g}, "
        f"{'your' if config.has_own_loss else config.loss} loss), batch {config.pictures_per_step}, "
        f"for {config.describe_length()}"
    )
    is_from_scratch = config.recipe == "fast" and config.network != "pretrained" and not run.resumed
    is_colour = data.pictures.channels == 3 and not data.pictures.has_bands
    could_be_latent = is_colour and not (pipeline.is_latent or pipeline.pairing)
    is_slow = run.processes.device.type == "cpu" and min(data.pictures.size) >= latents.DEFAULT_SIDE
    if is_from_scratch and could_be_latent and is_slow and config.latent is None:
        logger.warning(
            "On a CPU, a model of pixels needs many hours to draw objects at this size. For photographs, "
            f"{flag('latent', True)} gets there in minutes"
        )
