"""`evaluate`: every score that a config asks for."""

import math
import os
from dataclasses import asdict
from typing import Any

import diffusers
import numpy as np
import xxhash
from torch import Tensor

from ..classes import no_class
from ..data.cache import Pictures
from ..data.rows import Source
from ..data.sources import open_source
from ..data.splits import HELD_OUT_SPLITS
from ..errors import InputError, RunError
from ..launch import start_processes
from ..likelihood import Estimator
from ..loading import is_picture_folder, load_pipeline
from ..pipeline import DDPMPipeline
from . import quality, subjects
from .config import EvaluationConfig
from .spread import Tick, over_pictures

DEFAULT_BOUND_PICTURES = 64


def evaluate(model: str | os.PathLike | diffusers.DDPMPipeline, config: EvaluationConfig) -> dict[str, dict[str, Any]]:
    """Each score under its metric's name, with its `value` and how it was measured.

    `model` is a pipeline, anything that `load_pipeline` opens, or a folder of samples. Under
    `accelerate launch`, call it in every process.
    """
    device, pipeline = start_processes().device, None
    if isinstance(model, diffusers.DDPMPipeline):
        pipeline = DDPMPipeline(model.unet, model.scheduler)
    elif not is_picture_folder(model):
        pipeline = load_pipeline(model, config.cache_dir, device, config.allow_pickle)
    elif "bpd" in config.names:
        raise InputError(f"bpd needs a model, and {model} holds none; choose other --metrics for a folder of pictures")
    if pipeline:
        pipeline.set_progress_bar_config(disable=True)

    networks, scores = quality.load_networks(config, device), {}
    if pipeline and "bpd" in config.names:
        scores["bpd"] = _bound(pipeline, config)
    if networks:
        source = open_source(config, knows_classes=bool(pipeline and pipeline.class_names))
        compared = source.head(config.num_real_images)
        if pipeline:
            samples = subjects.of_model(pipeline, source, config)
            real = subjects.read_matching(
                compared, config, pipeline.picture_shape, pipeline.encoding, "the samples have"
            )
        else:
            samples, real = subjects.of_folder(str(model), compared, config)
        for name, score in quality.score_samples(samples, real, networks, config).items():
            scores[name] = score | _describe(source, real)
    for name, score in scores.items():
        if not math.isfinite(score["value"]):
            raise RunError(f"{name} is not finite: try --precision fp32, and check the weights")
    return {name: scores[name] for name in config.names}


def _describe(source: Source, pictures: Pictures) -> dict[str, Any]:
    # By its first picture, so that scores on more or fewer of the same data replace one another.
    digest = xxhash.xxh3_64_hexdigest(f"{len(source)}".encode() + pictures.rows[0].tobytes())
    return {"data": source.name, "dataset_id": source.hub_id, "data_digest": digest, "split": source.split}


def _bound(pipeline: DDPMPipeline, config: EvaluationConfig) -> dict[str, Any]:
    """Of the pictures alone: a conditional model is not told their classes, unless it never trained without them."""
    conditional = bool(pipeline.class_names) and no_class(pipeline.unet) is None
    source = open_source(config, need_labels=conditional, prefer=("test", *HELD_OUT_SPLITS, "train"))
    pictures = subjects.read_matching(
        source.head(config.num_images or DEFAULT_BOUND_PICTURES),
        config,
        pipeline.picture_shape,
        pipeline.encoding,
        "the model has",
    )
    estimator = Estimator(pipeline.diffusion, config.exact, config.seed)

    def job(numbers: np.ndarray, tick: Tick) -> Tensor:
        labels = subjects.class_labels(pipeline, source, pictures.labels[numbers]) if conditional else None
        denoiser = pipeline.denoiser(len(numbers), config.precision, labels)
        return estimator.measure(denoiser, pictures.batch(numbers).to(pipeline.device), numbers.tolist(), tick)

    batch_size = config.batch_size or pipeline.batch_size_hint
    bound = asdict(estimator.summarise(over_pictures(job, len(pictures), batch_size, "Bound", estimator.evaluations)))
    return {"value": bound.pop("bpd"), **bound, "conditional": conditional, **_describe(source, pictures)}
