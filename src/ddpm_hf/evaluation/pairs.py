"""Scores of a paired model: its samples against the true targets, beside the plain baseline."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config.sampling import PAIRED_METRICS, PUBLISHED_DINO, SMALL_DINO
from ..data.training_set import read_conditions
from ..errors import InputError, flag
from ..models.pairing import GIVEN, Pairing, resized
from ..pipeline.pipeline import DDPMPipeline
from ..pipeline.sample import Series
from ..runtime.devices import compute_dtype
from . import statistics
from .features import dinov2
from .held_out import PREFERRED_SPLITS, select
from .samples import Scoring, class_labels, describe_data
from .spread import Tick, over_pictures

DEFAULT_PAIRS = 256
LEAST_ERROR = 1e-10  # so that a perfect picture has a finite score


def psnr(x: Tensor, truths: Tensor) -> Tensor:
    """(B,) in decibels, for pictures in [-1, 1]."""
    error = (x.clamp(-1, 1) - truths).square().flatten(1).mean(1)
    return 10 * torch.log10(4 / error.clamp(min=LEAST_ERROR))


def plain_baseline(conditions: Tensor, truths: Tensor) -> Tensor:
    """The condition itself, enlarged with bicubic filtering and given the target's channels."""
    x = resized(conditions, truths.shape[2:])
    return x if x.shape == truths.shape else x[:, :3].mean(1, keepdim=True).expand_as(truths)


def score_pairs(scoring: Scoring, pipeline: DDPMPipeline, pairing: Pairing) -> dict[str, dict[str, Any]]:
    """On the test split, or else on the pairs that the model's run held out, or else on any."""
    config, device = scoring.config, scoring.processes.device
    names = list(PAIRED_METRICS) if config.metrics is None else config.names
    if others := [name for name in names if name not in PAIRED_METRICS]:
        raise InputError(f"a paired model has no {others[0]}; its scores are {' and '.join(PAIRED_METRICS)}")
    source = scoring.open(knows_classes=bool(pipeline.class_names), prefer=PREFERRED_SPLITS)
    if (pairing.kind == GIVEN) != (source.conditions is not None):
        way = f"{flag('condition_dir')} or {flag('condition_column')}"
        raise InputError(f"this model needs {way}" if pairing.kind == GIVEN else f"this model takes no {way}")
    selection = select(scoring, pipeline, source, config.num_images or DEFAULT_PAIRS, seeks_withheld=True)
    pictures, indices = selection.pictures, selection.indices
    given = read_conditions(selection.part, config, pictures.size, pairing)
    labels = class_labels(pipeline, source, pictures.labels[indices]) if pipeline.class_names else []
    network = None
    if "fd_dinov2" in names and (config.metrics or len(indices) > statistics.NEIGHBOURS):
        name = config.dinov2_model or (PUBLISHED_DINO if config.metrics else SMALL_DINO)
        network = dinov2(name, device, compute_dtype(config.precision, device))

    def job(numbers: np.ndarray, tick: Tick) -> Tensor:
        """(B, 3, 1 + features): PSNR and features of the samples, the baseline and the truths."""
        truths = pictures.batch(indices[numbers])
        conditions = given.batch(indices[numbers]) if given else pairing.derive(truths)
        # A series takes its conditions in turn, so they are rolled to where this batch begins.
        series = Series(pipeline, config, labels, conditions=conditions.roll(int(numbers[0]), 0))
        sides = [series.pictures(numbers.tolist()), plain_baseline(conditions, truths), truths]
        tick()
        rows = [[psnr(x, truths)[:, None], *([network(x)] if network else [])] for x in sides]
        return torch.stack([torch.cat(row, dim=1) for row in rows], dim=1)

    series = Series(pipeline, config)
    ours, plain, real = over_pictures(scoring.processes, job, len(indices), series.batch_size, "Pairs").unbind(1)
    about = {"count": len(indices), "real_count": len(indices), "sampler": config.sampler, "steps": series.steps}
    about |= {"held_out": selection.is_held_out, **describe_data(source, pictures)}
    scores = {"psnr": {"value": float(ours[:, 0].mean()), "baseline": float(plain[:, 0].mean()), **about}}
    if network:
        if len(indices) <= statistics.NEIGHBOURS:
            raise InputError(f"fd_dinov2 needs at least 4 pairs; got {len(indices)}")
        value, baseline = (statistics.frechet_distance(side[:, 1:], real[:, 1:]) for side in (ours, plain))
        method = {"feature_network": network.name, "comparable": False}
        scores["fd_dinov2"] = {"value": value, "baseline": baseline, **about, **method}
    return {name: scores[name] for name in names if name in scores}
