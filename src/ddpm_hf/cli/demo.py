"""Train on the bundled Fashion-MNIST pictures, save, reload, and write a grid of samples."""

import argparse
from importlib.resources import files
from pathlib import Path

from ..training.config import TrainConfig
from .arguments import Report, at_least

CREDIT = "Fashion-MNIST by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research), MIT licence"
PICTURES = str(files("ddpm_hf.data") / "fashion_mnist" / "fashion_mnist.parquet")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", type=Path, default="ddpm-demo", help="default: %(default)s")
    parser.add_argument("--max_train_minutes", type=float, default=2.5, help="default: %(default)s")
    parser.add_argument("--max_train_steps", type=at_least(1), help="stop sooner than that")
    parser.add_argument("--overwrite_output_dir", action="store_true", help="replace a run that is not a demo")


def run(args: argparse.Namespace) -> Report:
    from ..hub.export import sample_grid
    from ..loading import load_pipeline
    from ..storage import RUN_MARKER
    from ..training.run import train

    marker, sheet = args.output_dir / RUN_MARKER, args.output_dir / "grid.png"
    result = train(
        TrainConfig(
            dataset_name=PICTURES,
            data_credit=CREDIT,
            model="tiny",
            output_dir=args.output_dir,
            overwrite_output_dir=args.overwrite_output_dir or (marker.exists() and CREDIT in marker.read_text()),
            max_train_minutes=args.max_train_minutes,
            max_train_steps=args.max_train_steps,
        )
    )
    sample_grid(load_pipeline(args.output_dir), 64, 20).save(sheet)
    data = {"output_dir": str(args.output_dir), "grid": str(sheet), "steps": result.steps}
    return Report(data, [f"Trained {result.steps:,} steps. Open {sheet}"])
