"""A run's pictures: those that it trains on, and those that it holds out."""

from dataclasses import dataclass

import numpy as np

from ..data.cache import Pictures, prepare
from ..data.config import DataConfig
from ..data.rows import Source
from ..images.ranges import Ranges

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
    source: Source,
    config: DataConfig,
    size: tuple[int, int],
    channels: int | None,
    may_withhold: bool,
    known: Ranges | None = None,
) -> Corpus:
    """No picture is on both sides, however often it occurs."""
    pictures = prepare(source, config, size, channels, known)
    everything = np.arange(len(pictures))
    if source.held_out is not None:
        held_out = prepare(source.held_out.spread(MAX_HELD_OUT), config, size, pictures.channels, pictures.ranges)
        unseen = held_out.distinct[~np.isin(held_out.hashes[held_out.distinct], pictures.hashes)]
        return Corpus(source, pictures, everything, held_out, unseen)
    distinct = pictures.distinct
    count = min(MAX_HELD_OUT, len(distinct) // HELD_OUT_SHARE)
    withheld = distinct[np.linspace(0, len(distinct) - 1, count if may_withhold and count > 1 else 0).astype(int)]
    return Corpus(
        source, pictures, everything[~np.isin(pictures.hashes, pictures.hashes[withheld])], pictures, withheld
    )
