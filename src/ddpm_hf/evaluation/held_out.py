"""Scores on single pictures that a model was not trained on: the bound, and those of a paired model."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config.sampling import PAIRED_METRICS, PUBLISHED_DINO
from ..data.cache import Pictures
from ..data.rows import Source, evenly_spaced
from ..data.splits import HELD_OUT_SPLITS
from ..data.training_set import read_conditions, withheld_indices
from ..errors import InputError, flag
from ..images import from_pixels
from ..likelihood import Estimator
from ..models.pairing import GIVEN, Pairing, resized
from ..pipeline.pipeline import DDPMPipeline
from ..pipeline.sample import Series, default_batch_size
from ..runtime.devices import compute_dtype
from . import statistics
from .features import dinov2
from .samples import Measured, Scoring, class_labels, describe_data, needs_labels
from .statistics import psnr, ssim

PREFERRED_SPLITS = ("test", *HELD_OUT_SPLITS, "train")
DEFAULT_BOUND_PICTURES = 64
DEFAULT_PAIRS = 256
DEFAULT_WINDOWS = 32


class Selection(NamedTuple):
    part: Source  # the rows that `pictures` were read from
    pictures: Pictures
    indices: np.ndarray
    is_held_out: bool


def select(scoring: Scoring, pipeline: DDPMPipeline, source: Source, count: int, seeks_withheld: bool) -> Selection:
    """Choose up to `count` pictures: of a test split, or else those that the model's run withheld, or else any."""
    is_unseen = source.split in HELD_OUT_SPLITS
    history = pipeline.info.history
    if (history.withheld or history.data_digest) and seeks_withheld and not is_unseen:
        as_trained = replace(scoring, config=replace(scoring.config, center_crop=history.center_crop is not False))
        pictures = as_trained.read(source, pipeline)
        hashes = pictures.short_hashes(pictures.distinct)
        withheld = pictures.distinct[np.isin(hashes, (history.withheld or "").split())]
        if history.data_digest and pictures.digest.startswith(history.data_digest):
            withheld = withheld_indices(pictures)
        if len(withheld):
            return Selection(source, pictures, withheld[evenly_spaced(len(withheld), count)], True)
    part = source.head(count)
    pictures = scoring.read(part, pipeline)
    return Selection(part, pictures, np.arange(len(pictures)), is_unseen)


def score_bound(scoring: Scoring, pipeline: DDPMPipeline, count: int | None, seeks_unseen: bool) -> dict[str, Any]:
    """Measure bits per dimension. A model is not told the classes, unless it never trained without them.

    With `seeks_unseen`, data that has no test split is searched for the pictures that the model's run held out.
    """
    config, count = scoring.config, count or DEFAULT_BOUND_PICTURES
    conditional = needs_labels(pipeline)
    source = scoring.open(need_labels=conditional, prefer=PREFERRED_SPLITS)
    _, pictures, indices, is_held_out = select(scoring, pipeline, source, count, seeks_unseen)
    estimator = Estimator(pipeline.diffusion, config.exact, config.seed)

    def job(numbers: np.ndarray) -> Tensor:
        chosen = indices[numbers]
        labels = class_labels(pipeline, source, pictures.labels[chosen]) if conditional else None
        denoiser = pipeline.denoiser(len(chosen), config.precision, labels)
        title = f"Bound, to picture {numbers[-1] + 1:,} of {len(indices):,}" if scoring.processes.is_main else ""
        return estimator.measure(denoiser, pipeline.encode(pictures.batch(chosen)), numbers.tolist(), title)

    batch_size = config.batch_size or default_batch_size(pipeline)
    measured = scoring.processes.map(job, np.arange(len(indices)), batch_size)
    bound = asdict(estimator.summarise(measured))
    about = {"conditional": conditional, "held_out": is_held_out}
    about |= scoring.noise(lambda kept: estimator.summarise(measured[kept]).bpd, len(measured))
    return {"value": bound.pop("bpd"), **bound, **about, **describe_data(source, pictures)}


def score_pairs(scoring: Scoring, pipeline: DDPMPipeline, pairing: Pairing) -> Measured:
    """Score a paired model's samples against the true targets, beside the plain baseline."""
    config, device = scoring.config, scoring.processes.device
    names = list(PAIRED_METRICS) if config.metrics is None else config.names
    # DINOv2 ranks a blurred enlargement above a sharp one, and knows only photographs.
    allowed = [*PAIRED_METRICS, *["fd_dinov2"] * (pairing.factor == 1 and not pipeline.encoding.has_bands)]
    if others := [name for name in names if name not in allowed]:
        raise InputError(f"this paired model has no {others[0]}; its scores are {', '.join(allowed)}")
    source = scoring.open(knows_classes=bool(pipeline.class_names), prefer=PREFERRED_SPLITS)
    if (pairing.kind == GIVEN) != (config.pairing_kind == GIVEN):
        way = f"{flag('condition_dir')} or {flag('condition_column')}"
        raise InputError(f"this model needs {way}" if pairing.kind == GIVEN else f"this model takes no {way}")
    count = config.num_images or (DEFAULT_WINDOWS if pairing.window else DEFAULT_PAIRS)
    part, pictures, indices, is_held_out = select(scoring, pipeline, source, count, seeks_withheld=True)
    given = read_conditions(part, config, pictures.size)
    labels = class_labels(pipeline, source, pictures.labels[indices]) if pipeline.class_names else []
    network = None
    if "fd_dinov2" in names:
        if len(indices) <= statistics.NEIGHBOURS:
            raise InputError(f"fd_dinov2 needs at least 4 pairs; got {len(indices)}")
        network = dinov2(config.dinov2_model or PUBLISHED_DINO, device, compute_dtype(config.precision, device))

    def read(side: Pictures, numbers: np.ndarray) -> Tensor:
        """Read an upscaler's pictures whole, where it trained on crops."""
        if not pairing.window:
            return side.batch(indices[numbers])
        return from_pixels(torch.tensor(side.whole(indices[numbers[0]]))[None])

    def job(numbers: np.ndarray) -> Tensor:
        """Return (B, 3, 2 + features): PSNR, SSIM and features of the samples, the baseline and the truths."""
        truths = read(pictures, numbers)
        conditions = (read(given, numbers) if given else pairing.derive(truths)).clamp(-1, 1)
        # A series takes its conditions in turn, so they are rolled to where this batch begins.
        series = Series(pipeline, config, labels, conditions.roll(int(numbers[0]), 0), {"own_size": True})
        sides = [series.pictures(numbers.tolist()), plain_baseline(conditions, truths), truths]
        rows = [[psnr(x, truths)[:, None], ssim(x, truths)[:, None], *([network(x)] if network else [])] for x in sides]
        return torch.stack([torch.cat(row, dim=1) for row in rows], dim=1)

    series = Series(pipeline, config)
    batch_size = 1 if pairing.window else series.batch_size
    ours, plain, real = scoring.processes.map(job, np.arange(len(indices)), batch_size, "Pairs").unbind(1)
    about = {"count": len(indices), "real_count": len(indices), "sampler": config.sampler, "steps": series.steps}
    about |= {"held_out": is_held_out, **describe_data(source, pictures)}
    if network:
        about |= {"feature_network": network.name, "comparable": False}

    def measure(name: str, side: Tensor, kept: Tensor | slice = slice(None)) -> float:
        if name in PAIRED_METRICS:
            return float(side[kept, PAIRED_METRICS.index(name)].mean())
        return statistics.frechet_distance(side[kept, 2:], real[kept, 2:])

    return {
        name: {"value": measure(name, ours), "baseline": measure(name, plain), **about}
        | scoring.noise(partial(measure, name, ours), len(ours))
        for name in names
    }


def plain_baseline(conditions: Tensor, truths: Tensor) -> Tensor:
    """Return the condition itself, enlarged with bicubic filtering and given the target's channels."""
    x = resized(conditions, truths.shape[2:])
    return x if x.shape == truths.shape else x[:, :3].mean(1, keepdim=True).expand_as(truths)
