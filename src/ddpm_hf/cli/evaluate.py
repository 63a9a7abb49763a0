"""Score a model, or a folder of samples, against data."""

import argparse
import os
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..evaluation.config import EvaluationConfig
from .arguments import MODEL_HELP, Report, add_config, add_data_shorthand, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; or a folder of samples")
    add_data_shorthand(parser)
    add_config(parser, EvaluationConfig)
    parser.add_argument("--write_card", action="store_true", help="record the scores in the model card's metadata")


def run(args: argparse.Namespace) -> Report:
    config = read_config(args, EvaluationConfig)
    from ..evaluation.scores import evaluate
    from ..hub.card import add_score, card_path
    from ..loading import resolve_model

    card = card_path(Path(resolve_model(args.model))) if args.write_card else None
    if card and not card.is_file():
        raise InputError(f"--write_card needs a finished local model with its card, and there is no {card}")
    scores = evaluate(args.model, config)
    if card and os.environ.get("RANK", "0") == "0":
        for name, score in scores.items():
            add_score(card, score["data"], score["split"], name, f"{name} ({_method(score)})", round(score["value"], 5))
    return Report(scores, [line for name, score in scores.items() for line in _lines(name, score)])


def _method(score: dict[str, Any]) -> str:
    if "feature_network" not in score:
        return f"{score['count']:,} pictures, {'exact sum' if score['exact'] else 'estimate'}"
    drawn = f", {score['steps']} {score['sampler']} steps" if "sampler" in score else ""
    caveat = "" if score["comparable"] else "; not comparable with published scores"
    return f"{score['count']:,} samples{drawn}, {score['real_count']:,} real, {score['feature_network']}{caveat}"


def _lines(name: str, score: dict[str, Any]) -> list[str]:
    error = f" ± {score['standard_error']:.3f}" if score.get("standard_error") else ""
    lines = [f"{name}: {score['value']:.5g}{error} on {score['data']} {score['split']} ({_method(score)})"]
    if name == "bpd":
        lines.append(f"  rate {score['rate']:.3f} (of which L_T {score['prior']:.1e}) + decoder {score['decoder']:.3f}")
    return lines + ([f"  see {score['sheet']}"] if "sheet" in score else [])
