"""A run's pictures: those that it trains on, and those that it holds out."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..config.data import DataConfig
from ..images.ranges import Ranges
from ..models.pairing import Pairing
from .cache import Pictures, prepare
from .latents import Latents
from .rows import Source, evenly_spaced

MAX_HELD_OUT = 256
# With no split for it, one picture in this many is held out, if that makes at least two.
HELD_OUT_SHARE = 50


@dataclass(frozen=True)
class TrainingSet:
    source: Source
    pictures: Pictures
    indices: np.ndarray  # of the `pictures` that are trained on
    held_out: Pictures
    held_out_indices: np.ndarray
    latents: Latents | None = None  # of `pictures`, for a latent model
    held_out_latents: Latents | None = None
    conditions: Pictures | None = None  # paired with `pictures`, unless they are made from them
    held_out_conditions: Pictures | None = None
    clusters: np.ndarray | None = None  # of `pictures`, with -1 for none

    def held_out_samples(self, indices: np.ndarray) -> Tensor:
        return (self.held_out_latents or self.held_out).batch(indices)

    def conditions_of(self, pairing: Pairing, indices: np.ndarray, held_out: bool = False) -> Tensor:
        """Return conditions as (B, C, H, W) on the host, at the size that the pipeline takes them."""
        given = self.held_out_conditions if held_out else self.conditions
        targets = self.held_out if held_out else self.pictures
        return given.batch(indices) if given else pairing.derive(targets.batch(indices))


def read_conditions(source: Source, config: DataConfig, size: tuple[int, int]) -> Pictures | None:
    """Read any conditions that `source` has, for pictures of `size`."""
    pairing = source.pairing
    if source.conditions is None or pairing is None:
        return None
    _, height, width = pairing.shape(size)
    config = replace(config, value_range=None, skip_damaged=False)  # damaged pairs have been left out whole
    return prepare(source.conditions, config, (height, width), pairing.channels or None, pairing.ranges)


def with_conditions(data: TrainingSet, config: DataConfig) -> TrainingSet:
    source = data.source
    conditions = read_conditions(source, config, data.pictures.size)
    if conditions is None or source.held_out is None or source.pairing is None:
        return replace(data, conditions=conditions, held_out_conditions=conditions)
    alike = replace(source.pairing, channels=conditions.channels, ranges=conditions.ranges)
    held_out = read_conditions(replace(source.held_out.spread(MAX_HELD_OUT), pairing=alike), config, data.pictures.size)
    return replace(data, conditions=conditions, held_out_conditions=held_out)


def withheld_indices(pictures: Pictures) -> np.ndarray:
    """Choose the pictures that a run holds out when the data has no split for it."""
    distinct = pictures.distinct
    count = min(MAX_HELD_OUT, len(distinct) // HELD_OUT_SHARE)
    return distinct[evenly_spaced(len(distinct), count if count > 1 else 0)]


def load_training_set(
    source: Source,
    config: DataConfig,
    size: tuple[int, int],
    channels: int | None,
    may_withhold: bool,
    known: Ranges | None = None,
) -> TrainingSet:
    """No picture is on both sides, however often it occurs. `known` has the ranges of a model that is resumed."""
    pictures = prepare(source, config, size, channels, known)
    everything = np.arange(len(pictures))
    if source.held_out is not None:
        held_out = prepare(source.held_out.spread(MAX_HELD_OUT), config, size, pictures.channels, pictures.ranges)
        is_unseen = ~np.isin(held_out.hashes[held_out.distinct], pictures.hashes)
        return TrainingSet(source, pictures, everything, held_out, held_out.distinct[is_unseen])
    withheld = withheld_indices(pictures) if may_withhold else everything[:0]
    is_kept = ~np.isin(pictures.hashes, pictures.hashes[withheld])
    return TrainingSet(source, pictures, everything[is_kept], pictures, withheld)
