"""A run's pictures: those that it trains on, and those that it holds out."""

from dataclasses import dataclass, replace

import numpy as np

from ..data.cache import Pictures, prepare
from ..data.config import DataConfig
from ..data.sources import Source

MAX_HELD_OUT = 256
# With no split for it, one picture in this many is held out, if that makes at least two.
HELD_OUT_SHARE = 50


@dataclass(frozen=True)
class Corpus:
    source: Source
    pictures: Pictures
    members: np.ndarray
    held_out: Pictures
    held_out_members: np.ndarray


def load_corpus(
    source: Source, config: DataConfig, size: tuple[int, int], channels: int | None, may_withhold: bool
) -> Corpus:
    pictures = prepare(source, config, size, channels)
    everything = np.arange(len(pictures))
    if source.held_out is not None:
        held_out = prepare(
            source.held_out.spread(MAX_HELD_OUT), replace(config, center_crop=True), size, pictures.channels
        )
        return Corpus(source, pictures, everything, held_out, np.arange(len(held_out)))
    count = min(MAX_HELD_OUT, len(pictures) // HELD_OUT_SHARE)
    withheld = np.linspace(0, len(pictures) - 1, count if may_withhold and count > 1 else 0).astype(int)
    return Corpus(source, pictures, np.delete(everything, withheld), pictures, withheld)
