"""The grid of samples that previews and cards show."""

import torch
from PIL import Image

from ..config.options import SamplingOptions
from ..evaluation.guard import CopyCheck
from ..images import grid
from ..models.classes import ClassIndex
from ..models.verdict import uncleared_sources, verdict_of
from ..pipeline.pipeline import DDPMPipeline
from ..pipeline.sample import Series

PREVIEW_STEPS = 15
MAX_CLASS_ROWS = 16
MIN_CLASS_COLUMNS = 4
MAX_REDRAWS = 8


class SampleGrid:
    """A grid of samples from fixed noise, so that grids compare. A conditional model gets a row for each class."""

    def __init__(self, pipeline: DDPMPipeline, count: int = 16, steps: int | None = None) -> None:
        rows = min(len(pipeline.class_names), MAX_CLASS_ROWS)
        self.columns = max(MIN_CLASS_COLUMNS, count // rows) if rows else None
        labels = [ClassIndex(row) for row in range(rows) for _ in range(self.columns or 0)]
        options = SamplingOptions(num_inference_steps=min(steps or PREVIEW_STEPS, pipeline.num_train_timesteps))
        self.series = Series(pipeline, options, labels)
        self.samples = self.series.samples(range(len(labels) or count))
        self._image: Image.Image | None = None

    def image(self) -> Image.Image:
        pipeline = self.series.pipeline
        self._image = self._image or grid(pipeline.to_pil(pipeline.decode(self.samples)), self.columns)
        return self._image

    def image_without(self, check: CopyCheck) -> Image.Image | None:
        """Return the grid with later samples of the same classes in place of copies; None if copies keep coming."""
        places = torch.arange(len(self.samples))
        for turn in range(1, MAX_REDRAWS + 1):
            places = places[check.is_copy(self.series.pipeline, self.samples[places])]
            if not len(places):
                return self.image()
            self.samples[places] = self.series.samples((places + turn * len(self.samples)).tolist())
            self._image = None
        return None


def sample_grid(pipeline: DDPMPipeline, count: int = 16, steps: int | None = None) -> Image.Image:
    return SampleGrid(pipeline, count, steps).image()


def is_safe_to_show(pipeline: DDPMPipeline) -> bool:
    """Tell whether samples may be published that cannot be checked against the training pictures."""
    if pipeline.pairing:  # its samples would show the pictures that they were made from
        return False
    verdict = verdict_of(pipeline)
    return not (verdict and verdict.share) and not uncleared_sources(pipeline)
