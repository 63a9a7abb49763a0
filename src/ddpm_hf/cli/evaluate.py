"""The `evaluate` command: scores as lines of text, and in the model's card."""

import logging
from dataclasses import dataclass
from typing import Any

import ddpm_hf

from ..config.options import option
from ..config.sampling import EvaluationConfig
from ..errors import InputError, RunError
from ..runtime.exits import launched_rank
from .arguments import Report

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(EvaluationConfig):
    write_card: bool = option(False, "record the scores in the model card's metadata", group="scores")


def evaluate(config: EvaluateOptions, models: list[str]) -> Report:
    """Score a model or a folder of samples against data, or compare several."""
    if len(models) > 1:
        return _compare(config, models)
    (model,) = models
    if not config.write_card or launched_rank() != 0:
        return _report(ddpm_hf.evaluate(model, config))
    from ..hub.card import CardText
    from ..pipeline.loading import resolve_model
    from ..runs.model_folder import ModelFolder

    folder = ModelFolder(resolve_model(model))
    if folder.card_name is None:
        raise InputError(f"--write_card needs a local model with its card, and {folder.root} has none")
    with folder:  # so that no run changes the model between its scores and its card
        name = str(folder.card_name)
        CardText.read(folder.root / name)
        report = _report(ddpm_hf.evaluate(model, config))
        try:
            _write_scores(folder, name, report.data)
        except OSError as error:
            logger.warning("%s", "\n".join(report.lines))
            raise RunError(f"cannot write the card, which is unchanged; the scores are above: {error}") from error
    return report


def _compare(config: EvaluateOptions, models: list[str]) -> Report:
    from ..evaluation.results import NOISE_NOTE

    if config.write_card:
        raise InputError("--write_card takes one model at a time")
    comparison = ddpm_hf.evaluate(models, config)
    rows = comparison.rows()
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    methods = dict.fromkeys(f"{name}: {_method(score)}" for each in comparison.values() for name, score in each.items())
    return Report(comparison, [*lines, "", NOISE_NOTE, *methods])


def _write_scores(folder: Any, name: str, scores: dict[str, dict[str, Any]]) -> None:
    """Record the scores in the card `name` of a `ModelFolder`."""
    from ..hub.card import CardText, with_score

    card = CardText.read(folder.root / name)
    for metric, score in scores.items():
        local_name = f"local pictures {score['data_digest'][:8]}"
        hub_id = score["dataset_id"]
        data = {"type": hub_id or "local", "name": hub_id or local_name, "split": score["split"]}
        card = with_score(card, data, metric, _method(score), round(score["value"], 5))
    with folder.staging() as staging:
        (staging / name).write_bytes(card.encode())
        folder.commit(staging, merged=[name])


def _report(scores: dict[str, dict[str, Any]]) -> Report:
    return Report(scores, [line for name, score in scores.items() for line in _lines(name, score)])


def _method(score: dict[str, Any]) -> str:
    """Say how a score was measured."""
    if "real_count" not in score:
        given = ", given their classes" if score["conditional"] else ""
        kind = "held-out pictures" if score["held_out"] else "pictures"
        return f"{score['count']:,} {kind}{given}, {'exact sum' if score['exact'] else 'estimate'}"
    drawn = f", {score['steps']} {score['sampler']} steps" if "sampler" in score else ""
    drawn += f", classes: {score['classes']}" if "classes" in score else ""
    network = f", {score['feature_network']}" if "feature_network" in score else ""
    caveat = "" if score.get("comparable", True) else "; not comparable with published scores"
    return f"{score['count']:,} samples{drawn}, {score['real_count']:,} real{network}{caveat}"


def _lines(name: str, score: dict[str, Any]) -> list[str]:
    from ..evaluation.results import format_value

    value = format_value(name, score["value"])
    error = f" ± {score['standard_error']:.3f}" if score.get("standard_error") else ""
    lines = [f"{name}: {value}{error} on {score['data']} {score['split']} ({_method(score)})"]
    remarks = [f"{score['better']} is better"]
    if name == "bpd":
        remarks.append(f"rate {score['rate']:.3f} (of which L_T {score['prior']:.1e}) + decoder {score['decoder']:.3f}")
    if score.get("held_out") is False:
        remarks.append("the model may have trained on these pictures")
    if "baseline" in score:
        remarks.append(f"the condition itself, resized, scores {score['baseline']:.5g}")
    if "floor" in score:
        expected = "what to aim for" if name == "class_accuracy" else "the best to expect"
        remarks.append(f"real pictures score {format_value(name, score['floor'])}, which is {expected}")
    if name == "copies":
        verdict = "the samples repeat the data" if score["is_copying"] else "the samples are new"
        remarks.append(f"real pictures score {score['chance']:.1%} by chance, so {verdict}")
    if score.get("sheet"):
        remarks.append(f"see {score['sheet']}")
    return [*lines, f"  {'; '.join(remarks)}"]
