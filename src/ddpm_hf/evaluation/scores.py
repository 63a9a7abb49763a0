"""`evaluate`: every score that a config asks for."""

import math
import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import diffusers
import numpy as np
import xxhash
from torch import Tensor

from ..data.cache import Pictures
from ..data.rows import Source
from ..data.sources import given_data, open_source
from ..data.splits import HELD_OUT_SPLITS
from ..errors import InputError, RunError, flag
from ..likelihood import Estimator
from ..models.classes import no_class
from ..pipeline.loading import is_picture_folder, open_model
from ..pipeline.pipeline import DDPMPipeline
from ..pipeline.series import usual_batch_size
from ..runtime.processes import Processes, start_processes
from . import quality
from .config import EvaluationConfig
from .samples import class_labels, of_folder, of_model, read_matching
from .spread import Tick, over_pictures

if TYPE_CHECKING:
    from ..data.given import GivenData

DEFAULT_BOUND_PICTURES = 64


def evaluate(
    model: str | os.PathLike | diffusers.DiffusionPipeline, config: EvaluationConfig | None = None, dataset: Any = None
) -> dict[str, dict[str, Any]]:
    """Score a model against data. Under `accelerate launch`, call it in every process.

    Args:
        model: A pipeline, anything that `load_pipeline` opens, or a folder of samples.
        config: Which scores, and how to measure them.
        dataset: The real pictures, if the config names none, in any form that `train` takes.

    Returns:
        Under each metric's name, its `value` and how it was measured.
    """
    config = config or EvaluationConfig()
    processes = start_processes(config)
    given = given_data(dataset)
    pipeline = None
    if isinstance(model, diffusers.DiffusionPipeline) or not is_picture_folder(model):
        pipeline = open_model(model, config, config.cache_dir)
    elif "bpd" in config.names:
        raise InputError(
            f"bpd needs a model, and {model} holds none; choose other {flag('metrics')} for a folder of pictures"
        )
    if pipeline:
        pipeline.set_progress_bar_config(disable=True)

    networks, scores = quality.load_networks(config, processes.device), {}
    if pipeline and "bpd" in config.names:
        scores["bpd"] = _bound(pipeline, config, given, processes)
    if networks:
        source = open_source(config, knows_classes=bool(pipeline and pipeline.class_names), given=given)
        compared = source.head(config.num_real_images)
        if pipeline:
            samples = of_model(pipeline, source, config)
            real = read_matching(compared, config, pipeline.picture_shape, pipeline.encoding, "the samples have")
        else:
            samples, real = of_folder(str(model), compared, config)
        for name, score in quality.score_samples(samples, real, networks, config, processes).items():
            scores[name] = score | _describe(source, real)
    for name, score in scores.items():
        if not math.isfinite(score["value"]):
            raise RunError(f"{name} is not finite: try {flag('precision', 'fp32')}, and check the weights")
    return {name: scores[name] for name in config.names}


def _describe(source: Source, pictures: Pictures) -> dict[str, Any]:
    # By its first picture, so that scores on more or fewer of the same data replace one another.
    digest = xxhash.xxh3_64_hexdigest(f"{len(source)}".encode() + pictures.rows[0].tobytes())
    return {"data": source.name, "dataset_id": source.hub_id, "data_digest": digest, "split": source.split}


def _bound(
    pipeline: DDPMPipeline, config: EvaluationConfig, given: "GivenData | None", processes: Processes
) -> dict[str, Any]:
    """Of the pictures alone: a conditional model is not told their classes, unless it never trained without them."""
    conditional = bool(pipeline.class_names) and no_class(pipeline.unet) is None
    source = open_source(config, need_labels=conditional, prefer=("test", *HELD_OUT_SPLITS, "train"), given=given)
    pictures = read_matching(
        source.head(config.num_images or DEFAULT_BOUND_PICTURES),
        config,
        pipeline.picture_shape,
        pipeline.encoding,
        "the model has",
    )
    estimator = Estimator(pipeline.diffusion, config.exact, config.seed)

    def job(numbers: np.ndarray, tick: Tick) -> Tensor:
        labels = class_labels(pipeline, source, pictures.labels[numbers]) if conditional else None
        denoiser = pipeline.denoiser(len(numbers), config.precision, labels)
        return estimator.measure(
            denoiser, pictures.batch(numbers).to(pipeline.execution_device), numbers.tolist(), tick
        )

    batch_size = config.batch_size or usual_batch_size(pipeline)
    bound = asdict(
        estimator.summarise(over_pictures(processes, job, len(pictures), batch_size, "Bound", estimator.evaluations))
    )
    return {"value": bound.pop("bpd"), **bound, "conditional": conditional, **_describe(source, pictures)}
