"""A model folder as it is published: the pipeline, its card and its samples."""

from pathlib import Path

import torch
from PIL import Image

from ..images import grid
from ..pipeline import DDPMPipeline
from ..storage import updated_files
from .card import SAMPLES, card_path, readdress, render_card

PREVIEW_STEPS = 15
MAX_CLASS_ROWS, MIN_CLASS_COLUMNS = 16, 4


def sample_grid(pipeline: DDPMPipeline, count: int = 16, steps: int | None = None) -> Image.Image:
    """Always from the same noise, so that grids compare. A conditional model gets a row for each class."""
    rows = min(len(pipeline.class_names), MAX_CLASS_ROWS)
    columns = max(MIN_CLASS_COLUMNS, count // rows) if rows else None
    labels = torch.arange(rows).repeat_interleave(columns) if columns else None
    count = count if labels is None else len(labels)
    steps = min(steps or PREVIEW_STEPS, len(pipeline.diffusion))
    return grid(pipeline.sample_numbered(range(count), 0, steps, class_labels=labels), columns)


def export(
    pipeline: DDPMPipeline, folder: Path, samples: Image.Image, repo_id: str | None = None, card: str | None = None
) -> None:
    """Replace the model in `folder`. `model_index.json` lands last, so a first export is whole or absent."""
    title = (repo_id or folder.resolve().name).rpartition("/")[2]
    with updated_files(folder, last="model_index.json") as staging:
        pipeline.save_pretrained(staging)
        samples.save(staging / SAMPLES)
        (staging / card_path(folder).name).write_text(card or render_card(pipeline, title, repo_id), "utf-8")


def export_copy(pipeline: DDPMPipeline, source: Path, folder: Path, repo_id: str | None = None) -> None:
    """Export a pipeline that was loaded from `source`, with the card and samples that it had there, if any.

    The model is saved afresh, so no stray file or local path travels with it.
    """
    card = readdress(card_path(source).read_text("utf-8"), repo_id or ".") if card_path(source).is_file() else None
    samples = Image.open(source / SAMPLES) if (source / SAMPLES).is_file() else sample_grid(pipeline)
    export(pipeline, folder, samples, repo_id, card)
