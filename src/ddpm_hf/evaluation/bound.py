"""The `bpd` score: the variational bound on a dataset's pictures."""

from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from ..likelihood import Estimator
from ..models.classes import no_class
from ..pipeline.pipeline import DDPMPipeline
from ..pipeline.sample import usual_batch_size
from .held_out import PREFERRED_SPLITS, select
from .samples import Scoring, class_labels, describe_data
from .spread import Tick, over_pictures

DEFAULT_PICTURES = 64


def score_bound(scoring: Scoring, pipeline: DDPMPipeline, count: int | None, seeks_unseen: bool) -> dict[str, Any]:
    """Of the pictures alone: a conditional model is not told their classes, unless it never trained without them.

    With `seeks_unseen`, data that has no test split is searched for the pictures that the model's run held out.
    """
    config, count = scoring.config, count or DEFAULT_PICTURES
    conditional = bool(pipeline.class_names) and no_class(pipeline.unet) is None
    source = scoring.open(need_labels=conditional, prefer=PREFERRED_SPLITS)
    selection = select(scoring, pipeline, source, count, seeks_unseen)
    pictures, indices = selection.pictures, selection.indices
    estimator = Estimator(pipeline.diffusion, config.exact, config.seed)

    def job(numbers: np.ndarray, tick: Tick) -> Tensor:
        chosen = indices[numbers]
        labels = class_labels(pipeline, source, pictures.labels[chosen]) if conditional else None
        denoiser = pipeline.denoiser(len(chosen), config.precision, labels)
        return estimator.measure(denoiser, pipeline.encode(pictures.batch(chosen)), numbers.tolist(), tick)

    batch_size = config.batch_size or usual_batch_size(pipeline)
    measured = over_pictures(scoring.processes, job, len(indices), batch_size, "Bound", estimator.evaluations)
    bound = asdict(estimator.summarise(measured))
    about = {"conditional": conditional, "held_out": selection.is_held_out}
    return {"value": bound.pop("bpd"), **bound, **about, **describe_data(source, pictures)}
