"""What is scored, a model or a folder of samples, and the real pictures to match it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from ..classes import no_class
from ..data.cache import Pictures, choose_size, prepare, usual_size
from ..data.report import KINDS
from ..data.sources import Source, open_source
from ..errors import InputError
from ..pipeline import DDPMPipeline
from .config import EvaluationConfig

DEFAULT_SAMPLES = 1000


@dataclass(frozen=True)
class Samples:
    count: int
    batch: Callable[[np.ndarray], Tensor]  # by number, in [-1, 1]
    batch_size: int
    origin: dict[str, Any]


def read_matching(source: Source, config: EvaluationConfig, shape: tuple[int, int, int], subject: str) -> Pictures:
    """Pictures of many sizes are fitted as in training. One other size, or other channels, must be asked for."""
    channels, size = shape[0], shape[1:]
    found = config.size or usual_size(source)[0] or size
    if found != size:
        raise InputError(
            f"the data is {found[0]}x{found[1]}, but {subject} {size[0]}x{size[1]}; "
            f"to resize the data, pass --resolution {size[0]}x{size[1]}"
        )
    pictures = prepare(source, config, size, config.channels or (4 if channels == 4 else None))
    if pictures.channels != channels:
        raise InputError(
            f"the data is {KINDS[pictures.channels]} ({pictures.channels} channels), but {subject} {channels} "
            f"channels; to convert the data, pass --channels {channels}"
        )
    return pictures


def of_folder(folder: str, config: EvaluationConfig) -> tuple[Samples, tuple[int, int, int]]:
    config = replace(config, train_data_dir=folder, dataset_name=None, split=None)
    source = open_source(config, ignored=("grid.png",))  # the sheet that `ddpm-hf sample` leaves
    size = config.size or usual_size(source)[0] or choose_size(source, config)
    pictures = prepare(source.head(config.num_images or len(source)), config, size, config.channels)
    return Samples(len(pictures), pictures.batch, config.batch_size or 64, {"samples": source.name}), pictures.shape


def of_model(pipeline: DDPMPipeline, source: Source, config: EvaluationConfig) -> Samples:
    """A conditional model is asked for the data's classes in the data's proportions, if it knows them."""
    count, steps = (
        config.num_images or DEFAULT_SAMPLES,
        config.num_inference_steps or pipeline.usual_steps(config.sampler),
    )
    labels: list[Any] | None = None
    if source.class_names and set(source.class_names) <= set(pipeline.class_names):
        quantiles = np.sort(source.labels)[((np.arange(count) + 0.5) * len(source) / count).astype(int)]
        labels = [source.class_names[label] if label >= 0 else None for label in quantiles]
    elif pipeline.class_names and no_class(pipeline.unet) is None:
        labels = [number % len(pipeline.class_names) for number in range(count)]

    def batch(numbers: np.ndarray) -> Tensor:
        pictures = pipeline.sample_numbered(
            numbers.tolist(),
            config.seed,
            steps,
            output_type="pt",
            sampler=config.sampler,
            precision=config.precision,
            class_labels=labels and [labels[number] for number in numbers],
            guidance_scale=config.guidance_scale,
        )
        return pictures * 2 - 1

    return Samples(
        count, batch, config.batch_size or pipeline.batch_size_hint, {"sampler": config.sampler, "steps": steps}
    )
