"""The numbered pictures that a seed stands for, and `sample`, which writes them to a folder."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..config.options import SAMPLERS, SamplingOptions
from ..config.sampling import SampleConfig
from ..data.pairs import condition_files
from ..images import grid, sizes_of, to_unit
from ..models.classes import ClassIndex, every_class, find_classes, label_rows
from ..runs.pictures import PictureFolder, numbered_stems
from ..runtime.names import same_spelling
from ..runtime.progress import progress_bar
from ..runtime.seeds import Purpose, addressed_generator
from .loading import open_model
from .pipeline import DDPMPipeline, in_turn

ALL = "all"  # as the only class label, unless a class has that name
DEFAULT_COUNT = 16  # a grid of 4 by 4
# Pixels in a batch that keeps the device busy.
CPU_BATCH_PIXELS = 2**16
DEVICE_BATCH_PIXELS = 2**18
MAX_BATCH = 256
RESULT_PIXELS = 2**24


def default_batch_size(pipeline: DDPMPipeline) -> int:
    """Return the default number of pictures to sample at once."""
    pixels = CPU_BATCH_PIXELS if pipeline.execution_device.type == "cpu" else DEVICE_BATCH_PIXELS
    return max(1, min(MAX_BATCH, pixels // math.prod(pipeline.sample_shape[1:]) // (4 if pipeline.is_latent else 1)))


@dataclass(frozen=True)
class Series:
    """An endless series of numbered pictures. Each has its own noise, whatever batch it falls in.

    Each class has noise of its own too, or picture i would show the same shapes in every class.
    """

    pipeline: DDPMPipeline
    options: SamplingOptions = field(default_factory=SamplingOptions)
    labels: Sequence[Any] = ()  # taken in turn: picture i has label i, modulo their number
    conditions: Any = None  # likewise in turn: (N, C, H, W) in [-1, 1], or a list of what the pipeline reads
    arguments: dict[str, Any] = field(default_factory=dict)  # any others of the pipeline's
    first_values: Sequence[float | None] = ()  # likewise in turn: any that are set in x_T, to choose the cluster

    @property
    def steps(self) -> int:
        total = self.pipeline.num_train_timesteps
        default = min(total, self.pipeline.default_steps or SAMPLERS[self.options.sampler] or total)
        return self.pipeline.step_count(self.options.num_inference_steps or default)

    @property
    def batch_size(self) -> int:
        return self.options.batch_size or default_batch_size(self.pipeline)

    def batches(self, numbers: Sequence[int], output_type: str = "pil") -> Iterator[Any]:
        """Yield the pictures with these numbers, as the pipeline returns them."""
        for start in range(0, len(numbers), self.batch_size):
            batch = [int(number) for number in numbers[start : start + self.batch_size]]
            yield self._draw(batch, output_type)

    def pictures(self, numbers: Sequence[int]) -> Tensor:
        """Return the pictures as (len(numbers), C, H, W) in [-1, 1], on the host."""
        return torch.cat([batch.cpu() for batch in self.batches(numbers, "pt")]) * 2 - 1

    def samples(self, numbers: Sequence[int]) -> Tensor:
        """Return the pictures before any decoding, as (len(numbers), *sample_shape)."""
        if not self.pipeline.is_latent:
            return self.pictures(numbers)
        return torch.cat([batch.cpu() for batch in self.batches(numbers, "latent")])

    def _draw(self, numbers: list[int], output_type: str) -> Any:
        options = self.options
        labels = in_turn(self.labels, numbers)
        conditions = in_turn(self.conditions, numbers)
        if labels and self.pipeline.class_names:
            places = zip(numbers, label_rows(self.pipeline.unet, labels, len(numbers)).tolist())
            generators = [addressed_generator(Purpose.CLASS_SAMPLE, options.seed, *place) for place in places]
        else:
            generators = [addressed_generator(Purpose.SAMPLE, options.seed, number) for number in numbers]
        latents = None
        if self.first_values:
            latents = self.pipeline.starting_noise(len(numbers), self.pipeline.noise_source(generators, len(numbers)))
            for x, value in zip(latents, in_turn(self.first_values, numbers)):
                if value is not None:
                    x[0, 0, 0] = value
        return self.pipeline(
            len(numbers),
            generators,
            self.steps,
            output_type,
            sampler=options.sampler,
            precision=options.precision,
            latents=latents,
            class_labels=labels,
            guidance_scale=options.guidance_scale,
            autoguidance_scale=options.autoguidance_scale,
            condition_image=to_unit(conditions) if isinstance(conditions, Tensor) else conditions,
            **dict[str, Any](own_size=False) | self.arguments,
        )[0]


@dataclass(frozen=True)
class SampleResult:
    count: int
    output_dir: Path
    grid: Path | None
    sampler: str
    steps: int


def sample(model: str | os.PathLike | DDPMPipeline, config: SampleConfig | None = None) -> SampleResult:
    """Write pictures to `config.output_dir`, numbered or named after their conditions, and a grid beside that folder.

    Args:
        model: A pipeline, or anything that `load_pipeline` opens.
        config: How many pictures, and how to draw them.

    Returns:
        Their `count`, `output_dir` and `grid`, with the `sampler` and its `steps`.
    """
    config = config or SampleConfig()
    with PictureFolder(config.output_dir) as folder:
        conditions = condition_files(config.condition_image) if config.condition_image else {}
        pipeline = open_model(model, config)
        labels = _read_labels(pipeline, config.class_labels or [])
        turn = len(labels) if config.class_labels == [ALL] else 1  # every class comes equally often
        count = config.num_images or len(conditions) or math.ceil(DEFAULT_COUNT / turn) * turn
        stems = _named_after(list(conditions), count) if conditions else numbered_stems(count)
        folder.protect([config.image, config.mask_image, *conditions.values()])
        folder.check_room(stems, config.overwrite_output_dir, labelled=bool(config.class_labels))
        editing = {name: getattr(config, name) for name in ("image", "strength", "mask_image", "resamples", "own_size")}
        if config.own_size and (conditions or config.image) and not config.batch_size:
            config = replace(config, batch_size=_batch_at_own_size(pipeline, [config.image, *conditions.values()]))
        series = Series(pipeline, config, labels, list(conditions.values()), editing)
        encoding = pipeline.encoding

        def make_grid(first: list[Any]) -> Image.Image:
            return grid(first, len(labels) if len(labels) > 1 else None)

        batches = _with_progress(series, count, "data" if encoding.is_deep else "pil")
        names = [pipeline.class_names[label] for label in labels]
        grid_file = folder.write_all(stems, batches, make_grid, names, encoding)
    return SampleResult(count, folder.root, grid_file, config.sampler, series.steps)


def _batch_at_own_size(pipeline: DDPMPipeline, inputs: list[Any]) -> int:
    """Return how many results to hold at once."""
    largest = max(map(math.prod, sizes_of(inputs))) * (pipeline.pairing.factor if pipeline.pairing else 1) ** 2
    return max(1, min(default_batch_size(pipeline), RESULT_PIXELS // largest))


def _named_after(stems: list[str], count: int) -> list[str]:
    """Name `count` pictures after their conditions, which are taken in turn. Later rounds get a number."""
    rounds = (divmod(number, len(stems)) for number in range(count))
    return [f"{stems[index]}-{turn + 1}" if turn else stems[index] for turn, index in rounds]


def _read_labels(pipeline: DDPMPipeline, given: list[Any]) -> list[ClassIndex]:
    """Find the classes that were asked for. Commas separate them too, unless a class has one in its name."""
    names = set(map(same_spelling, pipeline.class_names))
    if given == [ALL] and names and ALL not in names:
        return every_class(pipeline.unet)
    words = [word for text in map(str, given) for word in ([text] if same_spelling(text) in names else text.split(","))]
    return find_classes(pipeline.class_names, words)


def _with_progress(series: Series, count: int, output_type: str) -> Iterator[Any]:
    is_one_batch = count <= series.batch_size
    series.pipeline.set_progress_bar_config(disable=not is_one_batch)
    with progress_bar("Sampling", count, unit=" pictures", disable=is_one_batch) as progress:
        for batch in series.batches(range(count), output_type):
            yield batch
            progress.update(len(batch))
