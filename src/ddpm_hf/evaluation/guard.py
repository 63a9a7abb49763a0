"""Checking a model for copies: which samples to draw, and how many."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config.data import DataConfig
from ..config.options import SamplingOptions
from ..data.cache import Pictures, prepare
from ..data.rows import Source
from ..data.sources import given_data, open_source
from ..data.training_set import TrainingSet, read_conditions
from ..errors import InputError, flag
from ..models.classes import ClassIndex, every_class, no_class
from ..models.info import PictureSet, Verdict
from ..models.pairing import GIVEN, Pairing
from ..models.verdict import record_verdict, uncleared_sources, verdict_of
from ..pipeline.pipeline import DDPMPipeline
from ..pipeline.sample import Series
from ..runtime.seeds import Purpose, addressed_generator
from .copies import CopyDetector

logger = logging.getLogger(__name__)

SAMPLING_STEPS = 10
# With no copy among the fewest samples, the true share is under 5% at 95% confidence. A few copies call for the most.
LEAST_SAMPLES = 64
MOST_SAMPLES = 256
CLEAR_SHARE = 0.25  # beyond chance; so many copies need no second look
# A small class or cluster is learnt by heart first, and is lost among the rest. So each such group is tried, and the
# likeliest again alone.
SAMPLES_PER_GROUP = 2
SUSPECT_GROUPS = 8
SAMPLES_PER_SUSPECT = 32
# A paired model is given mosaics of so many tiles a side, and now and then a blank.
TILES = 4
BLANK_SHARE = 0.25


class Group(NamedTuple):
    """What a model is asked for, to draw from one class or cluster."""

    label: ClassIndex | None
    first_value: float | None = None  # of x_T, which chooses the cluster


def _groups(pipeline: DDPMPipeline) -> list[Group]:
    groups = [Group(label) for label in every_class(pipeline.unet)]
    if no_class(pipeline.unet) is not None:
        groups.append(Group(None))
    if clusters := pipeline.clusters:
        for row, first_value in zip(clusters.classes.tolist(), clusters.first_values()):
            groups.append(Group(ClassIndex(row) if pipeline.class_names else None, first_value))
    return groups


class CopyCheck:
    """Compares a model's samples with the training pictures of `data`, or with their latents if it has those."""

    def __init__(self, data: TrainingSet) -> None:
        self.data = data
        self._detector: CopyDetector | None = None

    @property
    def detector(self) -> CopyDetector:
        views = (self.data.latents or self.data.pictures).views()
        if self._detector is None or len(self._detector.views) != len(views):  # a latent run adds mirror images
            self._detector = CopyDetector(views, self.data.indices)
        return self._detector

    def is_copy(self, pipeline: DDPMPipeline, samples: Tensor) -> Tensor:
        """Tell for each sample, before it is decoded, whether it is a copy."""
        return self.detector.is_copy(self._ratios(pipeline, samples))

    def measure(self, pipeline: DDPMPipeline, count: int = LEAST_SAMPLES) -> Verdict:
        """Judge at least `count` samples, and more where those leave a doubt."""
        groups = _groups(pipeline)
        options = SamplingOptions(num_inference_steps=min(SAMPLING_STEPS, pipeline.num_train_timesteps))
        conditions = self._new_conditions(pipeline.pairing) if pipeline.pairing else None

        def draw(groups: list[Group], start: int, end: int) -> Tensor:
            labels, first_values = [group.label for group in groups], [group.first_value for group in groups]
            series = Series(pipeline, options, labels, conditions, first_values=first_values)
            return self._ratios(pipeline, series.samples(range(start, end)))

        ratios = draw(groups, 0, max(count, SAMPLES_PER_GROUP * len(groups)))
        verdict = self.detector.judge(ratios)
        if 0 < verdict.share < verdict.chance + CLEAR_SHARE and len(ratios) < MOST_SAMPLES:
            ratios = torch.cat([ratios, draw(groups, len(ratios), MOST_SAMPLES)])
            verdict = self.detector.judge(ratios)
        if verdict.is_copying or not groups:
            return verdict

        copies = (self.detector.is_copy(ratios).nonzero()[:, 0] % len(groups)).bincount()
        for row in copies.argsort(descending=True, stable=True)[: min(SUSPECT_GROUPS, int(copies.count_nonzero()))]:
            alone = self.detector.judge(draw([groups[row]], len(ratios), len(ratios) + SAMPLES_PER_SUSPECT))
            if alone.share >= alone.chance + CLEAR_SHARE:
                return replace(verdict, is_copying=True)
        return verdict

    def _ratios(self, pipeline: DDPMPipeline, samples: Tensor) -> Tensor:
        return self.detector.ratios(samples if self.data.latents else pipeline.decode(samples))

    def _new_conditions(self, pairing: Pairing) -> Tensor:
        """Make conditions that show no training picture, so that a sample which shows one has it from memory."""
        generator = addressed_generator(Purpose.MOSAICS, 0)
        chosen = torch.randint(len(self.data.indices), (LEAST_SAMPLES,), generator=generator)
        real = self.data.conditions_of(pairing, self.data.indices[chosen.numpy()])
        height, width = real.shape[2:]
        tiles = torch.arange(height)[:, None] * TILES // height * TILES + torch.arange(width) * TILES // width
        mosaics = torch.zeros_like(real)
        for tile in range(TILES**2):
            shift = [int(torch.randint(side, (), generator=generator)) for side in (height, width)]
            donors = real[torch.randperm(len(real), generator=generator)].roll(shift, (2, 3))
            mosaics = torch.where(tiles == tile, donors, mosaics)
        return mosaics * (torch.rand(len(real), 1, 1, 1, generator=generator) > BLANK_SHARE)


def describe_verdict(verdict: Verdict) -> str:
    outcome = "the model is copying" if verdict.is_copying else "the model is not copying"
    return (
        f"{verdict.share:.1%} of {verdict.samples} samples repeat a training picture, and {verdict.chance:.1%} of real "
        f"pictures would by chance: {outcome}"
    )


def check_against(pipeline: DDPMPipeline, config: DataConfig, dataset: Any) -> tuple[CopyCheck, Verdict]:
    """Check a saved model against the pictures that `config` or `dataset` gives, and record what that settles."""
    source = open_source(
        config, given=given_data(dataset), channels=pipeline.picture_shape[0], pairing=pipeline.pairing
    )
    earlier = verdict_of(pipeline) or Verdict()
    uncleared = uncleared_sources(pipeline)
    covered = _sources_in(source, config, pipeline, uncleared)
    if uncleared and not covered:
        raise InputError(
            f"{source.name} does not hold just the {uncleared[0].count:,} pictures that this model must be checked "
            "against; give those, with the data settings of the run that learnt from them"
        )
    center_crop = bool(covered) and all(known.center_crop for known in covered)
    config = replace(config, center_crop=center_crop, preserve_input_precision=pipeline.encoding.deep)
    pictures = _read(source, config, pipeline, list(pipeline.picture_shape))
    conditions = read_conditions(source, config, pictures.size)
    if pipeline.pairing and pipeline.pairing.kind == GIVEN and conditions is None:
        raise InputError(f"a paired model's check also needs {flag('condition_dir')} or {flag('condition_column')}")
    everything = np.arange(len(pictures))
    check = CopyCheck(TrainingSet(source, pictures, everything, pictures, everything[:0], conditions=conditions))
    verdict = check.measure(pipeline)
    logger.info("%s", describe_verdict(verdict))
    if covered and not earlier.is_copying:
        checked = [*earlier.checked, *(known.digest for known in covered)]
        record_verdict(pipeline, replace(verdict, step=pipeline.info.history.steps, checked=checked))
    return check, verdict


def _sources_in(
    source: Source, config: DataConfig, pipeline: DDPMPipeline, wanted: list[PictureSet]
) -> list[PictureSet]:
    """Return those of the `wanted` that are this data. One that has no digest can be told only by its count."""
    found = []
    for known in pipeline.info.history.sources:
        as_then = replace(config, center_crop=known.center_crop, preserve_input_precision=known.deep)
        if known.shape and _read(source, as_then, pipeline, known.shape).unordered_digest == known.digest:
            found.append(known.digest)
    if found:
        return [known for known in wanted if known.digest in found]
    return [known for known in wanted if known.digest is None and len(source) >= known.count]


def _read(source: Source, config: DataConfig, pipeline: DDPMPipeline, shape: list[int]) -> Pictures:
    return prepare(source, config, (shape[1], shape[2]), shape[0], pipeline.encoding.ranges)
