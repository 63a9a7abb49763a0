"""The results of `evaluate` as tables, and whether two models' scores differ by more than their noise."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config.sampling import SHARES
from ..runtime.progress import html_table

GROUPS = 10
STANDARD_ERRORS = 2.26  # Student's t at 95%, for so many groups
NOISE_NOTE = "* is the best. ~ differs from it by no more than the noise; more samples may tell them apart"


class Scores(dict[str, dict[str, Any]]):
    """Under each metric's name, its `value`, whether lower or higher is `better`, and how it was measured."""

    def _repr_html_(self) -> str:
        rows = [["Score", "Value", "Better", "Real pictures", "Measured on"]]
        for name, score in self.items():
            floor = format_value(name, score["floor"]) if "floor" in score else ""
            rows.append([name, format_value(name, score["value"]), score["better"], floor, f"{score['count']:,}"])
        return html_table(rows)


class Comparison(dict[str, Scores]):
    """The `Scores` of each model. Each score also says whether it `is_best`, and if not, `is_within_noise` of that."""

    @property
    def metrics(self) -> dict[str, dict[str, Any]]:
        """Every metric that some model has, with one of its scores."""
        return {name: score for scores in self.values() for name, score in scores.items()}

    def mark_best(self) -> None:
        """Compare each score with the best. Models share their seeds, so the error is that of paired differences."""
        for name, first in self.metrics.items():
            scores = [scores[name] for scores in self.values() if name in scores]
            estimates = [np.array(score.pop("jackknife")) for score in scores]
            values = np.array([score["value"] for score in scores])
            best = values.argmin() if first["better"] == "lower" else values.argmax()
            for score, own in zip(scores, estimates):
                is_paired = len(own) == len(estimates[best]) > 0
                error = math.sqrt((len(own) - 1) * np.var(own - estimates[best])) if is_paired else math.inf
                gap = abs(score["value"] - values[best])
                score |= {"is_best": bool(gap == 0), "is_within_noise": bool(0 < gap <= STANDARD_ERRORS * error)}

    def rows(self) -> list[list[str]]:
        """Return a heading, and a row for each model."""

        def cell(name: str, score: dict[str, Any] | None) -> str:
            if score is None:
                return "-"
            return format_value(name, score["value"]) + " *" * score["is_best"] + " ~" * score["is_within_noise"]

        heading = ["Model", *(f"{name} ({score['better']} is better)" for name, score in self.metrics.items())]
        rows = [[model, *(cell(name, scores.get(name)) for name in self.metrics)] for model, scores in self.items()]
        return [heading, *rows]

    def _repr_html_(self) -> str:
        return f"{html_table(self.rows())}<p>{NOISE_NOTE}</p>"


def jackknife(measure: Callable[[Tensor], float], count: int) -> list[float]:
    """Return `measure(kept)` with each group of `count` samples left out in turn, or nothing if they are too few.

    Groups are interleaved, because samples may come sorted by class.
    """
    groups = torch.arange(count) % GROUPS
    return [measure(groups != group) for group in range(GROUPS)] if count >= GROUPS else []


def format_value(metric: str, value: float) -> str:
    return f"{value:.1%}" if metric in SHARES else f"{value:.5g}"
