"""`sample`: a folder of pictures from a model."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ..config.sampling import SampleConfig
from ..data.pairs import condition_files
from ..images import grid
from ..models.classes import ClassIndex, find_classes
from ..runs.pictures import PictureFolder, numbered_stems
from ..runtime.names import same_spelling
from ..runtime.progress import progress_bar
from .loading import open_model
from .pipeline import DDPMPipeline
from .series import Series

DEFAULT_COUNT = 16


@dataclass(frozen=True)
class SampleResult:
    count: int
    output_dir: Path
    grid: Path
    sampler: str
    steps: int


def sample(model: str | os.PathLike | DDPMPipeline, config: SampleConfig | None = None) -> SampleResult:
    """Write pictures and their grid to `config.output_dir`, numbered or named after their conditions.

    Args:
        model: A pipeline, or anything that `load_pipeline` opens.
        config: How many pictures, and how to draw them.

    Returns:
        Their `count`, `output_dir` and `grid`, with the `sampler` and its `steps`.
    """
    config = config or SampleConfig()
    with PictureFolder(config.output_dir) as folder:
        conditions = condition_files(config.condition_image) if config.condition_image else {}
        count = config.num_images or len(conditions) or DEFAULT_COUNT
        stems = _named_after(list(conditions), count) if conditions else numbered_stems(count)
        folder.protect([config.image, config.mask_image, *conditions.values()])
        folder.check_room(stems, config.overwrite_output_dir, labelled=bool(config.class_labels))
        pipeline = open_model(model, config)
        labels = _read_labels(pipeline, config.class_labels or [])
        editing = {name: getattr(config, name) for name in ("image", "strength", "mask_image", "resamples")}
        series = Series(pipeline, config, labels, list(conditions.values()) or None, editing)
        encoding = pipeline.encoding

        def make_grid(first: list[Any]) -> Image.Image:
            shown = [encoding.to_picture(values) for values in first] if encoding.is_deep else first
            return grid(shown, len(labels) if len(labels) > 1 else None)

        batches = _with_progress(series, count, "data" if encoding.is_deep else "pil")
        sheet = folder.write_all(stems, batches, make_grid, [pipeline.class_names[label] for label in labels])
    return SampleResult(count, folder.root, sheet, config.sampler, series.steps)


def _named_after(stems: list[str], count: int) -> list[str]:
    """Conditions are taken in turn, and later rounds are told apart by a number."""
    rounds = (divmod(number, len(stems)) for number in range(count))
    return [f"{stems[index]}-{turn + 1}" if turn else stems[index] for turn, index in rounds]


def _read_labels(pipeline: DDPMPipeline, given: list[Any]) -> list[ClassIndex]:
    """Commas separate classes too, unless a class has one in its name."""
    names = set(map(same_spelling, pipeline.class_names))
    words = [word for text in map(str, given) for word in ([text] if same_spelling(text) in names else text.split(","))]
    return find_classes(pipeline.class_names, words)


def _with_progress(series: Series, count: int, output_type: str) -> Iterator[Any]:
    is_one_batch = count <= series.batch_size
    series.pipeline.set_progress_bar_config(disable=not is_one_batch)
    with progress_bar("Sampling", count, unit=" pictures", disable=is_one_batch) as progress:
        for batch in series.batches(range(count), output_type):
            yield batch
            progress.update(len(batch))
