"""Train on the bundled Fashion-MNIST pictures, save, reload, and write a grid of samples."""

import argparse
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from ..config.options import DeviceOptions, option
from ..config.training import TrainConfig
from .arguments import Report, add_config, read_config

CREDIT = "Fashion-MNIST by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research), MIT licence"
PICTURES = str(files("ddpm_hf.data") / "fashion_mnist" / "fashion_mnist.parquet")


@dataclass(frozen=True, kw_only=True)
class DemoOptions(DeviceOptions):
    output_dir: str | Path = option("ddpm-demo", "where the model and its grid go", group="run")
    max_train_minutes: float = option(2.5, "stop after this much training")
    max_train_steps: int | None = option(None, "stop sooner, at this step")
    overwrite_output_dir: bool = option(False, "replace a run that is not a demo")


class DemoConfig(TrainConfig):
    command = "demo"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, DemoOptions)


def run(args: argparse.Namespace) -> Report:
    options = read_config(args, DemoOptions)
    from .. import load_pipeline, train
    from ..hub.grids import sample_grid
    from ..runs.model_folder import read_marker
    from ..runs.names import GRID
    from ..runs.pictures import write_sheet

    holds_a_demo = read_marker(Path(options.output_dir)).get("command") == DemoConfig.command
    flags: dict[str, Any] = vars(options) | {"overwrite_output_dir": options.overwrite_output_dir or holds_a_demo}
    result = train(DemoConfig(dataset_name=PICTURES, data_credit=CREDIT, model="tiny", **flags))
    samples = sample_grid(load_pipeline(result.output_dir, device=options.device), 64, 20)
    sheet = write_sheet(samples, result.output_dir, GRID)
    data = {"output_dir": result.output_dir, "grid": sheet, "steps": result.steps}
    return Report(data, [f"Trained {result.steps:,} steps. Open {sheet}"], is_on_disk=True)
