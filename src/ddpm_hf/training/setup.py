"""From a config, and perhaps a checkpoint, to a run that has passed every check."""

import logging
import math
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from ..data.cache import choose_size
from ..data.report import describe
from ..data.sources import open_source
from ..errors import InputError
from ..execution import compute_dtype
from ..images import Encoding
from ..images.ranges import Ranges
from ..notes import read_note, write_note
from ..pipeline import DDPMPipeline
from ..unet import as_pair
from . import facts, resuming
from .config import TrainConfig
from .corpus import Corpus, load_corpus
from .models import Blueprint, new_model
from .recipes import Situation
from .settings import LENGTHS, RunSettings, decide
from .steward import Position

logger = logging.getLogger(__name__)

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class Setup:
    """A run that has passed every check."""

    settings: RunSettings
    pipeline: DDPMPipeline
    corpus: Corpus
    data: dict[str, Any]
    at: Position


def _dtype(config: TrainConfig, device: torch.device) -> torch.dtype:
    # The launcher says "no" when it was told nothing, so only its other values count.
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    asked = launched if config.mixed_precision == "auto" and launched in ("bf16", "fp16") else config.mixed_precision
    return compute_dtype("fp32" if asked == "no" else str(asked), device)


def _read_pictures(config: TrainConfig, blueprint: Blueprint, known: Ranges | None) -> Corpus:
    source = open_source(config, need_labels=bool(config.class_conditional))
    size = config.size or (
        as_pair(blueprint.size) if blueprint.size else choose_size(source, config, 2 ** (blueprint.levels - 1))
    )
    blueprint.check_size(size)
    if blueprint.pipeline and config.channels not in (None, blueprint.channels):
        raise InputError(f"--channels is {config.channels}, but the model has {blueprint.channels}")
    corpus = load_corpus(source, config, size, config.channels or blueprint.channels, config.recipe != "paper", known)
    for line in describe(source, corpus.pictures):
        logger.info("%s", line)
    return corpus


def set_up(
    config: TrainConfig, accelerator: Accelerator, checkpoint: Path | None, earlier: dict[str, Any] | None
) -> Setup:
    device, blueprint = accelerator.device, Blueprint.of(config, checkpoint)
    if earlier and (pipeline := blueprint.pipeline):
        resuming.check_same_model(config, pipeline, earlier)
        corpus = _read_pictures(config, blueprint, pipeline.encoding.ranges)
        resuming.check_same_data(corpus, pipeline, earlier["data"])
        network = earlier["settings"]["network"]
        at = Position(earlier["step"], earlier["seen"], earlier["seconds"])
    else:
        corpus = _read_pictures(config, blueprint, None)
        pipeline, network = new_model(config, blueprint, corpus, device)
        at = Position()
    data = resuming.describe_data(corpus, config.class_conditional)

    situation = Situation(
        network=network,
        width=pipeline.unet.config.block_out_channels[0],
        pixels=math.prod(corpus.pictures.size),
        pictures=len(corpus.members),
        prediction_type=pipeline.diffusion.prediction_type,
        learns_variance=pipeline.diffusion.learns_variance,
        fine_tunes=network == "pretrained",
        processes=accelerator.num_processes,
        device=device,
    )
    settings = decide(config, situation, earlier["settings"] if earlier else {}, DTYPE_NAMES[_dtype(config, device)])
    if earlier and settings.progress(at.step, at.seconds) >= 1:
        # No step will be taken, so the model must not claim settings that it never trained with.
        recorded = {name: value for name, value in earlier["settings"].items() if name in asdict(settings)}
        settings = replace(settings, **{name: value for name, value in recorded.items() if name not in LENGTHS})
        return Setup(settings, pipeline, corpus, data, at)
    if earlier:
        logger.info("Resuming from %s", checkpoint)
        resuming.report_changes(asdict(settings), earlier["settings"])
    before = (
        read_note(pipeline.unet, "training") if earlier else facts.starting_facts(config, settings, corpus, pipeline)
    )
    write_note(pipeline.unet, "training", facts.current_facts(before, settings, corpus, device))
    resized = corpus.source.usual_size != corpus.pictures.size
    converted = bool(config.channels or blueprint.channels) if not earlier else pipeline.encoding.converted
    Encoding(corpus.pictures.ranges, settings.preserve_input_precision, resized, converted).record(pipeline.unet)
    if settings.class_conditional:
        write_note(pipeline.unet, "no_class_trained", settings.label_dropout > 0)
    _announce(pipeline, corpus, settings, device)
    return Setup(settings, pipeline, corpus, data, at)


def _announce(pipeline: DDPMPipeline, corpus: Corpus, settings: RunSettings, device: torch.device) -> None:
    held_out = len(corpus.held_out_members)
    limits = [
        f"{limit:,g} {unit}"
        for limit, unit in ((settings.max_train_steps, "steps"), (settings.max_train_minutes, "minutes"))
        if limit
    ]
    origin = corpus.source.held_out.split if corpus.source.held_out else "the training pictures"
    logger.info("Held out: %s", f"{held_out} from {origin}" if held_out else "none, so there is no held-out loss")
    logger.info(
        f"Model: {settings.network}, {pipeline.unet.num_parameters():,} parameters, predicting "
        f"{pipeline.diffusion.prediction_type}, in {settings.precision} on {settings.processes} x {device.type}"
    )
    logger.info(
        f"Recipe: {settings.recipe} ({settings.optimizer} at {settings.learning_rate:g}, {settings.loss} loss), "
        f"batch {settings.pictures_per_step}, for {' or '.join(limits)}"
    )
