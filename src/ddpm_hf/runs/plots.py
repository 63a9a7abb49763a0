"""Line plots, through the optional matplotlib."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import InputError, require_extra
from .names import LOG
from .run_folder import read_log


def new_figure(panels: int = 1) -> tuple[Any, Any]:
    require_extra("matplotlib", "plots")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * panels, 3.4), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def render(figure: Any) -> Image.Image:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return Image.open(buffer).convert("RGB")


def rate_distortion(table: Sequence[dict[str, float]]) -> Image.Image:
    """Plot the three panels of the paper's figure 5."""
    names = {"reverse_steps": "Reverse steps done", "rate": "Rate (bits/dim)", "rmse": "Distortion (RMSE, 0..255)"}
    figure, panels = new_figure(3)
    for axes, (x, y) in zip(panels, [("reverse_steps", "rmse"), ("reverse_steps", "rate"), ("rate", "rmse")]):
        axes.plot([row[x] for row in table], [row[y] for row in table], "o-")
        axes.set(xlabel=names[x], ylabel=names[y])
    return render(figure)


def loss(run_folders: Sequence[Path]) -> Image.Image:
    """Plot the training and held-out loss, with a line for each run."""
    figure, panels = new_figure(2)
    titles = {"loss": "Training loss", "held_out_loss": "Held-out error in ε, EMA weights"}
    for folder in run_folders:
        log = folder.expanduser() / LOG
        if not log.is_file():
            raise InputError(f"{folder} has no {LOG}; name the output folder of a training run")
        records = [record for _, record in read_log(log)]
        for axes, (key, title) in zip(panels, titles.items()):
            points = {record["step"]: record[key] for record in records if record.get(key) is not None}
            axes.plot(list(points), list(points.values()), ".-" if len(points) < 40 else "-")
            axes.set(xlabel="Step", title=title)
            if points:
                axes.set_yscale("log")
    if len(run_folders) > 1:
        names = [str(folder).replace("$", r"\$") for folder in run_folders]  # or matplotlib reads them as formulas
        panels[0].legend(panels[0].lines, names, fontsize=8)
    return render(figure)
