"""The grid of samples that previews and cards show."""

from PIL import Image

from ..images import grid, to_pil
from ..models.classes import ClassIndex
from ..pipeline.pipeline import DDPMPipeline
from ..pipeline.series import Series
from ..runtime.options import SamplingOptions

PREVIEW_STEPS = 15
MAX_CLASS_ROWS = 16
MIN_CLASS_COLUMNS = 4


def sample_grid(pipeline: DDPMPipeline, count: int = 16, steps: int | None = None) -> Image.Image:
    """Always from the same noise, so that grids compare. A conditional model gets a row for each class."""
    rows = min(len(pipeline.class_names), MAX_CLASS_ROWS)
    columns = max(MIN_CLASS_COLUMNS, count // rows) if rows else None
    labels = [ClassIndex(row) for row in range(rows) for _ in range(columns or 0)]
    options = SamplingOptions(num_inference_steps=min(steps or PREVIEW_STEPS, len(pipeline.diffusion)))
    pictures = Series(pipeline, options, labels).pictures(range(len(labels) or count))
    return grid(to_pil(pictures), columns)
