"""`evaluate`: the scores that a config asks for, or a summary in about a minute."""

import math
import os
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers

from ..config.sampling import HIGHER_IS_BETTER, PAIRED_METRICS, SMALL_DINO, SUMMARY, EvaluationConfig
from ..data.rows import Source
from ..data.sources import given_data, open_source
from ..errors import InputError, RunError, flag
from ..pipeline.loading import is_picture_folder, open_model
from ..pipeline.pipeline import DDPMPipeline, default_scale
from ..runtime.exits import Extras
from ..runtime.processes import start_processes
from ..unet import multiplications
from .held_out import score_bound, score_pairs
from .quality import Networks, load_networks, score_samples
from .results import Comparison, Scores
from .samples import Measured, Scoring, describe_data, of_folder, of_model
from .statistics import NEIGHBOURS

# A summary's size follows from what two CPU cores take, and not from a clock, so that scores repeat.
SAMPLING_SECONDS, LATENT_SAMPLING_SECONDS = 8, 24
SUMMARY_STEPS = 20
SECONDS_PER_MULTIPLICATION = 1.5e-11
SECONDS_PER_DECODED_PIXEL = 2e-5
LEAST_SAMPLES = 16
MOST_SAMPLES = 256
SAMPLES_PER_BOUND_PICTURE = 4  # whose 60 evaluations then take less time than the samples
REFERENCE_PICTURES = 384  # as many as DINOv2-small has features


type Model = str | os.PathLike | diffusers.DiffusionPipeline


def evaluate(model: Model | list[Model], config: EvaluationConfig | None = None, dataset: Any = None) -> Any:
    """Score a model against data, or compare several. Under `accelerate launch`, call it in every process.

    Args:
        model: A pipeline, anything that `load_pipeline` opens, or a folder of samples; or a list of those.
        config: Which scores, and how to measure them. With no `metrics`, a quick summary.
        dataset: The real pictures, if the config names none, in any form that `train` takes.

    Returns:
        Under each metric's name, its `value`, whether lower or higher is `better`, and how it was measured. For a
        list, those scores under each model's name, all from the same seeds and the same real pictures.
    """
    config = config or EvaluationConfig()
    processes = start_processes(config)
    compares = isinstance(model, list | tuple)
    models: Any = model if compares else [model]
    names = [f"model {at}" if _is_pipeline(each) else str(each) for at, each in enumerate(models, 1)]
    pipelines = {name: _open(each, config) for name, each in zip(names, models)}
    if not pipelines or len({each.picture_shape for each in pipelines.values() if each}) > 1:
        raise InputError("give one or more models that make pictures of one size, or their scores cannot be compared")
    scoring = Scoring(config, processes, partial(open_source, config, given=given_data(dataset)), compares)
    affordable = min(affordable_samples(each, config) for each in pipelines.values())
    # Each is let go once it is scored, with its packed weights and graphs.
    results = Comparison({name: _score(scoring, pipelines.pop(name), name, affordable) for name in list(pipelines)})
    if not compares:
        return results[names[0]]
    results.mark_best()
    return results


def _is_pipeline(model: Model) -> bool:
    return isinstance(model, diffusers.DiffusionPipeline)


def _open(model: Model, config: EvaluationConfig) -> DDPMPipeline | None:
    """Open a model, or return None for a folder of samples."""
    if not _is_pipeline(model) and is_picture_folder(model):
        return None
    pipeline = open_model(model, config, config.cache_dir)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _score(scoring: Scoring, pipeline: DDPMPipeline | None, model: str, affordable: int) -> Scores:
    """Score a model, or else the folder `model`. A summary draws no more than `affordable` samples."""
    config = scoring.config
    if pipeline:
        as_trained = partial(scoring.open, channels=pipeline.picture_shape[0], pairing=pipeline.pairing)
        scoring = replace(scoring, open=as_trained)
    if config.metrics and "bpd" in config.names:
        if pipeline is None:
            raise InputError(f"bpd needs a model, and {model} holds none; choose other {flag('metrics')} for a folder")
        if pipeline.why_no_bound:
            raise InputError(pipeline.why_no_bound)
    if pipeline and pipeline.pairing:
        scores = score_pairs(scoring, pipeline, pipeline.pairing)
    elif {*PAIRED_METRICS} & {*config.names} or config.pairing_kind:
        raise InputError("psnr, ssim and conditions need a model that was trained on paired pictures")
    else:
        scores = _asked(scoring, pipeline, model) if config.metrics else _summary(scoring, pipeline, model, affordable)
    for name, score in scores.items():
        if not math.isfinite(score["value"]):
            raise RunError(f"{name} is not finite: try {flag('precision', 'fp32')}, and check the weights")
        score["better"] = "higher" if name in HIGHER_IS_BETTER else "lower"
    order = config.names if config.metrics else (*PAIRED_METRICS, *SUMMARY)
    return Scores({name: scores[name] for name in order if name in scores})


def _asked(scoring: Scoring, pipeline: DDPMPipeline | None, folder: str) -> Measured:
    """Measure the scores that the config names."""
    config = scoring.config
    networks = load_networks(config, scoring.processes.device, has_classes=True)
    scores = {}
    if "bpd" in config.names and pipeline:
        scores["bpd"] = score_bound(scoring, pipeline, config.num_images, seeks_unseen=False)
    if networks or "copies" in config.names:
        source = scoring.open(knows_classes=bool(pipeline and pipeline.class_names))
        if "class_accuracy" in config.names and not _has_classes(pipeline, source):
            raise InputError("class_accuracy needs a model with classes, and data that is labelled with them")
        scores |= _of_samples(scoring, pipeline, folder, source, networks)
    return scores


def _has_classes(pipeline: DDPMPipeline | None, source: Source) -> bool:
    return bool(pipeline and pipeline.class_names and (source.labels >= 0).sum() > NEIGHBOURS)


def _summary(scoring: Scoring, pipeline: DDPMPipeline | None, folder: str, affordable: int) -> Measured:
    """Measure each score that the model, the data and the machine allow."""
    config = scoring.config
    source = scoring.open(knows_classes=bool(pipeline and pipeline.class_names))
    count = config.num_images or max(1, min(affordable, len(source) // 2))
    scores, networks = {}, []
    if pipeline and not pipeline.why_no_bound:
        pictures = config.num_images or max(LEAST_SAMPLES, count // SAMPLES_PER_BOUND_PICTURE)
        scores["bpd"] = score_bound(scoring, pipeline, pictures, seeks_unseen=True)
    real_count = min(config.num_real_images, count + REFERENCE_PICTURES)
    dinov2_model = config.dinov2_model or SMALL_DINO
    config = replace(config, num_images=count, num_real_images=real_count, dinov2_model=dinov2_model)
    if min(count, len(source) - count) > NEIGHBOURS and not (pipeline and pipeline.encoding.has_bands):
        with Extras().attempt("load DINOv2 to judge the samples", InputError):
            networks = load_networks(config, scoring.processes.device, _has_classes(pipeline, source))
    return scores | _of_samples(replace(scoring, config=config), pipeline, folder, source, networks)


def affordable_samples(pipeline: DDPMPipeline | None, config: EvaluationConfig) -> int:
    """Return how many samples a summary has time for. `pipeline` is None for a folder of samples."""
    if pipeline is None or pipeline.execution_device.type != "cpu":
        return MOST_SAMPLES
    seconds = SECONDS_PER_MULTIPLICATION * multiplications(pipeline.unet) * (pipeline.student_steps or SUMMARY_STEPS)
    scale = default_scale(pipeline, config.sampler) if config.autoguidance_scale is None else config.autoguidance_scale
    if scale != 1:  # the guide runs too
        seconds *= 2
    if pipeline.is_latent:
        seconds += SECONDS_PER_DECODED_PIXEL * math.prod(pipeline.picture_shape[1:])
    budget = LATENT_SAMPLING_SECONDS if pipeline.is_latent else SAMPLING_SECONDS
    return max(LEAST_SAMPLES, min(MOST_SAMPLES, 2 ** round(math.log2(budget / seconds))))


def _of_samples(
    scoring: Scoring, pipeline: DDPMPipeline | None, folder: str, source: Source, networks: Networks
) -> Measured:
    """Score the samples of a model or a folder. Copies are sought in all the data; distances use a part."""
    config = scoring.config
    part = source if "copies" in config.names else source.head(config.num_real_images)
    if pipeline:
        saw_crops = any(known.digest and not known.center_crop for known in pipeline.info.history.sources)
        if "copies" in config.names and saw_crops:  # it may copy any of them
            scoring = replace(scoring, config=replace(config, center_crop=False))
        samples, searched = of_model(pipeline, source, config), scoring.read(part, pipeline)
    else:
        samples, searched = of_folder(folder, part, config)
    real = searched.spread(config.num_real_images)
    scores = score_samples(scoring, samples, searched, real, networks)
    return {name: score | describe_data(source, real) for name, score in scores.items()}
