"""`evaluate`: every score that a config asks for."""

import os
from dataclasses import asdict
from typing import Any

import diffusers
import numpy as np
from torch import Tensor

from ..data.folders import HELD_OUT_SPLITS
from ..data.sources import open_source
from ..errors import InputError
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
        pipeline = load_pipeline(model, config.cache_dir, device)
    elif "bpd" in config.names:
        raise InputError(f"bpd needs a model, and {model} holds none; choose other --metrics for a folder of pictures")
    if pipeline:
        pipeline.set_progress_bar_config(disable=True)

    networks, scores = quality.load_networks(config, device), {}
    if pipeline and "bpd" in config.names:
        scores["bpd"] = _bound(pipeline, config)
    if networks:
        source = open_source(config)
        if pipeline:
            samples, shape = subjects.of_model(pipeline, source, config), pipeline.picture_shape
        else:
            samples, shape = subjects.of_folder(str(model), config)
        real = subjects.read_matching(source.head(config.num_real_images), config, shape, "the samples have")
        for name, score in quality.score_samples(samples, real, networks, config).items():
            scores[name] = score | {"data": source.name, "split": source.split}
    return {name: scores[name] for name in config.names}


def _bound(pipeline: DDPMPipeline, config: EvaluationConfig) -> dict[str, Any]:
    """Of the pictures alone: a conditional model is not told their classes."""
    source = open_source(config, prefer=("test", *HELD_OUT_SPLITS, "train"))
    pictures = subjects.read_matching(
        source.head(config.num_images or DEFAULT_BOUND_PICTURES), config, pipeline.picture_shape, "the model has"
    )
    estimator = Estimator(pipeline.diffusion, config.exact, config.seed)

    def job(numbers: np.ndarray, tick: Tick) -> Tensor:
        denoiser = pipeline.denoiser(len(numbers), config.precision)
        return estimator.measure(denoiser, pictures.batch(numbers).to(pipeline.device), numbers.tolist(), tick)

    batch_size = config.batch_size or pipeline.batch_size_hint
    bound = asdict(estimator.summarise(over_pictures(job, len(pictures), batch_size, "Bound", estimator.evaluations)))
    return {"value": bound.pop("bpd"), **bound, "data": source.name, "split": source.split}
