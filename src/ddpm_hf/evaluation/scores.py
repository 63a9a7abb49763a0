"""`evaluate`: every score that a config asks for."""

import math
import os
from dataclasses import replace
from typing import Any

import diffusers

from ..config.sampling import HIGHER_IS_BETTER, SUMMARY, EvaluationConfig
from ..data.rows import Source
from ..data.sources import given_data
from ..errors import InputError, RunError, flag
from ..pipeline.loading import is_picture_folder, open_model
from ..pipeline.pipeline import DDPMPipeline
from ..runtime.exits import Extras
from ..runtime.processes import start_processes
from . import quality, summary
from .bound import score_bound
from .pairs import score_pairs
from .samples import Scoring, describe_data, of_folder, of_model
from .statistics import NEIGHBOURS

METRIC_ORDER = ("psnr", *SUMMARY)
Scores = dict[str, dict[str, Any]]


def evaluate(
    model: str | os.PathLike | diffusers.DiffusionPipeline, config: EvaluationConfig | None = None, dataset: Any = None
) -> Scores:
    """Score a model against data. Under `accelerate launch`, call it in every process.

    Args:
        model: A pipeline, anything that `load_pipeline` opens, or a folder of samples.
        config: Which scores, and how to measure them. With no `metrics`, a quick summary.
        dataset: The real pictures, if the config names none, in any form that `train` takes.

    Returns:
        Under each metric's name, its `value`, whether lower or higher is `better`, and how it was measured.
    """
    config = config or EvaluationConfig()
    processes = start_processes(config)
    pipeline = None
    if isinstance(model, diffusers.DiffusionPipeline) or not is_picture_folder(model):
        pipeline = open_model(model, config, config.cache_dir)
        pipeline.set_progress_bar_config(disable=True)
    scoring = Scoring(config, processes, given_data(dataset))
    if pipeline and pipeline.pairing:
        scores = score_pairs(scoring, pipeline, pipeline.pairing)
    elif "psnr" in config.names or config.condition_dir or config.condition_column:
        raise InputError("psnr and conditions need a model that was trained on paired pictures")
    else:
        scores = (_summary if config.metrics is None else _asked)(scoring, pipeline, str(model))
    for name, score in scores.items():
        if not math.isfinite(score["value"]):
            raise RunError(f"{name} is not finite: try {flag('precision', 'fp32')}, and check the weights")
        score["better"] = "higher" if name in HIGHER_IS_BETTER else "lower"
    order = config.names if config.metrics else METRIC_ORDER
    return {name: scores[name] for name in order if name in scores}


def _asked(scoring: Scoring, pipeline: DDPMPipeline | None, folder: str) -> Scores:
    config = scoring.config
    if "bpd" in config.names and pipeline is None:
        raise InputError(f"bpd needs a model, and {folder} holds none; choose other {flag('metrics')} for a folder")
    if "bpd" in config.names and pipeline and pipeline.why_no_bound:
        raise InputError(pipeline.why_no_bound)
    networks = quality.load_networks(config, scoring.processes.device)
    scores = {}
    if "bpd" in config.names and pipeline:
        scores["bpd"] = score_bound(scoring, pipeline, config.num_images, seeks_unseen=False)
    if networks or "copies" in config.names:
        source = scoring.open(knows_classes=bool(pipeline and pipeline.class_names))
        scores |= _of_samples(scoring, pipeline, folder, source, networks, config.num_real_images)
    return scores


def _summary(scoring: Scoring, pipeline: DDPMPipeline | None, folder: str) -> Scores:
    """Each score that the model, the data and the machine allow."""
    source = scoring.open(knows_classes=bool(pipeline and pipeline.class_names))
    asked = scoring.config.num_images
    config = summary.summary_config(scoring.config, pipeline, len(source))
    count = config.num_images or 1
    scores, networks = {}, []
    if "bpd" in config.names and pipeline:
        pictures = asked or max(summary.LEAST_SAMPLES, count // summary.SAMPLES_PER_BOUND_PICTURE)
        scores["bpd"] = score_bound(scoring, pipeline, pictures, seeks_unseen=True)
    if min(count, len(source) - count) > NEIGHBOURS:
        with Extras().attempt("load DINOv2 to judge the samples", InputError):
            networks = quality.load_networks(config, scoring.processes.device)
    real_count = count + summary.REFERENCE_PICTURES
    return scores | _of_samples(replace(scoring, config=config), pipeline, folder, source, networks, real_count, True)


def _of_samples(
    scoring: Scoring,
    pipeline: DDPMPipeline | None,
    folder: str,
    source: Source,
    networks: quality.Networks,
    real_count: int,
    has_floor: bool = False,
) -> Scores:
    """Copies are sought among all the real pictures; distances use `real_count` of them."""
    config = scoring.config
    part = source if "copies" in config.names else source.head(real_count)
    if pipeline:
        if "copies" in config.names and any(
            known.digest and not known.center_crop for known in pipeline.info.history.sources
        ):
            scoring = replace(scoring, config=replace(config, center_crop=False))  # it may copy any of its crops
        samples, searched = of_model(pipeline, source, config), scoring.read(part, pipeline)
    else:
        samples, searched = of_folder(folder, part, config)
    real = searched.spread(min(real_count, config.num_real_images))
    scores = quality.score_samples(scoring, samples, searched, real, networks, has_floor)
    return {name: score | describe_data(source, real) for name, score in scores.items()}
