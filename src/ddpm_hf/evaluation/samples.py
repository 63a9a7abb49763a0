"""What is scored, a model or a folder of samples, and the real pictures to match it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from ..config.sampling import EvaluationConfig
from ..data.cache import MAX_KEPT_SIDE, Pictures, choose_size, prepare
from ..data.report import describe_channels
from ..data.rows import Source
from ..data.sources import open_source
from ..errors import InputError, flag
from ..images import Encoding
from ..images.ranges import PLAIN
from ..models.classes import ClassIndex, every_class, find_classes, no_class, spare_row
from ..pipeline.pipeline import DDPMPipeline
from ..pipeline.sample import Series
from ..runs.names import GRID
from ..runtime.processes import Processes
from .results import jackknife

DEFAULT_SAMPLES = 1000
Measured = dict[str, dict[str, Any]]  # by metric


@dataclass(frozen=True)
class Scoring:
    """One call of `evaluate`."""

    config: EvaluationConfig
    processes: Processes
    open: Callable[..., Source]  # the real data, given the options of `open_source`
    compares: bool = False  # several models

    def noise(self, measure: Callable[[Tensor], float], count: int) -> dict[str, Any]:
        """Return what a comparison needs to know of a score's noise. `measure` scores the samples that a mask keeps."""
        return {"jackknife": jackknife(measure, count)} if self.compares else {}

    def read(self, source: Source, pipeline: DDPMPipeline) -> Pictures:
        """Read real pictures as the model's training read its own."""
        return _read_matching(source, self.config, pipeline.picture_shape, pipeline.encoding, "the model has")


@dataclass(frozen=True)
class Samples:
    """Numbered pictures to score."""

    count: int
    batch: Callable[[Any], Tensor]  # by an array of numbers, in [-1, 1]
    batch_size: int
    origin: dict[str, Any]  # how they were made, for the report
    labels: np.ndarray | None = None  # the data's class that each was asked to show, or -1


def of_model(pipeline: DDPMPipeline, source: Source, config: EvaluationConfig) -> Samples:
    """Return a model's samples. It is asked for the data's classes in the data's proportions, if both have classes."""
    count = config.num_images or DEFAULT_SAMPLES
    labels: list[Any] = []
    origin: dict[str, Any] = {}
    quantiles = None
    if pipeline.class_names and source.class_names:
        quantiles = np.sort(source.labels)[((np.arange(count) + 0.5) * len(source) / count).astype(int)]
        labels, origin["classes"] = class_labels(pipeline, source, quantiles), "the data's"
    elif needs_labels(pipeline):
        labels, origin["classes"] = every_class(pipeline.unet), "in turn"
    elif pipeline.class_names:
        origin["classes"] = "none, as the data has none"
    series = Series(pipeline, config, labels)
    origin |= {"sampler": config.sampler, "steps": series.steps}
    return Samples(count, series.pictures, series.batch_size, origin, quantiles)


def of_folder(folder: str, data: Source, config: EvaluationConfig) -> tuple[Samples, Pictures]:
    """Return the samples in a folder, and real pictures to match. Deep samples are read in the data's range."""
    plain = EvaluationConfig(train_data_dir=folder, cache_dir=config.cache_dir)
    source = open_source(plain, ignored=(GRID,))  # earlier releases put it among the samples
    source = source.head(config.num_images or len(source))
    size = config.size or source.usual_size or choose_size(source, config)
    pictures = prepare(source, replace(config, value_range=None), size, config.channels)
    real = _read_matching(data, config, pictures.shape, Encoding(), "the samples have")
    deep = {kind: span for kind, span in real.ranges.items() if kind != PLAIN}
    if deep:
        pictures = prepare(source, replace(config, value_range=None), size, config.channels, deep)
    return Samples(len(pictures), pictures.batch, config.batch_size or 64, {"samples": source.name}), real


def _read_matching(
    source: Source, config: EvaluationConfig, shape: tuple[int, int, int], encoding: Encoding, subject: str
) -> Pictures:
    """Read `source` in `shape`. A size or channels that training would not have taken must be asked for."""
    channels, size = shape[0], shape[1:]
    own = source.usual_size or size
    was_resized = source.view.window or encoding.resized or max(own) > MAX_KEPT_SIDE
    is_fitted = was_resized or choose_size(source, config) == size
    found = config.size or (size if is_fitted else own)
    if found != size:
        raise InputError(
            f"the data is {found[0]}x{found[1]}, but {subject} {size[0]}x{size[1]}; "
            f"to resize the data, pass {flag('resolution', f'{size[0]}x{size[1]}')}"
        )
    wanted = config.channels or (channels if channels not in (1, 3) or encoding.converted else None)
    config = replace(config, preserve_input_precision=config.preserve_input_precision or encoding.deep)
    pictures = prepare(source, config, size, wanted, encoding.ranges)
    if pictures.channels != channels:
        raise InputError(
            f"the data is {describe_channels(pictures)} ({pictures.channels} channels), but {subject} {channels} "
            f"channels; to convert the data, pass {flag('channels', channels)}"
        )
    return pictures


def class_labels(pipeline: DDPMPipeline, source: Source, labels: np.ndarray) -> list[ClassIndex | None]:
    """Return the model's classes for the data's labels. Each class of the data must be one of the model's."""
    names = pipeline.class_names
    present = np.unique(source.labels[source.labels >= 0]).tolist()
    # A model that was saved without names can only have the data's classes in the data's order.
    is_by_position = spare_row(pipeline.unet) is None and len(names) == len(source.class_names)
    try:
        found = find_classes(names, [label if is_by_position else source.class_names[label] for label in present])
    except InputError as error:
        raise InputError(f"the data has a class that the model does not know: {error}") from None
    rows = dict(zip(present, found))
    return [rows.get(label) for label in labels.tolist()]


def describe_data(source: Source, pictures: Pictures) -> dict[str, Any]:
    """Name the data of a score: by its first picture, so that scores on more or less of it replace one another."""
    digest = xxhash.xxh3_64_hexdigest(f"{len(source)}".encode() + pictures.rows[0].tobytes())
    return {"data": source.name, "dataset_id": source.hub_id, "data_digest": digest, "split": source.split}


def needs_labels(pipeline: DDPMPipeline) -> bool:
    """Tell whether a model has classes, and never trained without one."""
    return bool(pipeline.class_names) and no_class(pipeline.unet) is None
