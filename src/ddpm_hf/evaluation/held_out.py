"""Finding pictures that a model was not trained on."""

from dataclasses import dataclass

import numpy as np

from ..data.cache import Pictures
from ..data.rows import Source, evenly_spaced
from ..data.splits import HELD_OUT_SPLITS
from ..data.training_set import withheld_indices
from ..pipeline.pipeline import DDPMPipeline
from .samples import Scoring

PREFERRED_SPLITS = ("test", *HELD_OUT_SPLITS, "train")


@dataclass(frozen=True)
class Selection:
    part: Source  # the rows that `pictures` were read from
    pictures: Pictures
    indices: np.ndarray
    is_held_out: bool


def select(scoring: Scoring, pipeline: DDPMPipeline, source: Source, count: int, seeks_withheld: bool) -> Selection:
    """Up to `count` pictures: of a test split, or else those that the model's run withheld, or else any."""
    is_unseen = source.split in HELD_OUT_SPLITS
    digest = pipeline.info.history.data_digest
    if digest and seeks_withheld and not is_unseen:
        pictures = scoring.read(source, pipeline)
        if pictures.digest.startswith(digest):  # the very pictures that the run had
            withheld = withheld_indices(pictures)
            return Selection(source, pictures, withheld[evenly_spaced(len(withheld), count)], True)
    part = source.head(count)
    pictures = scoring.read(part, pipeline)
    return Selection(part, pictures, np.arange(len(pictures)), is_unseen)
