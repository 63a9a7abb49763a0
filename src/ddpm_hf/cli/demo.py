"""Train on the bundled Fashion-MNIST pictures, save, reload, and write a grid of samples."""

import argparse
from importlib.resources import files

from ..training.config import TrainConfig
from .arguments import Report, at_least, path

CREDIT = "Fashion-MNIST by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research), MIT licence"
PICTURES = str(files("ddpm_hf.data") / "fashion_mnist" / "fashion_mnist.parquet")


class DemoConfig(TrainConfig):
    command = "demo"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", type=path, default="ddpm-demo", help="default: %(default)s")
    parser.add_argument("--max_train_minutes", type=float, default=2.5, help="default: %(default)s")
    parser.add_argument("--max_train_steps", type=at_least(1), help="stop sooner than that")
    parser.add_argument("--overwrite_output_dir", action="store_true", help="replace a run that is not a demo")


def run(args: argparse.Namespace) -> Report:
    from ..hub.export import sample_grid
    from ..loading import load_pipeline
    from ..runs.names import GRID
    from ..runs.pictures import write_sheet
    from ..runs.run_folder import read_marker
    from ..training.run import train

    holds_a_demo = read_marker(args.output_dir).get("command") == DemoConfig.command
    result = train(
        DemoConfig(
            dataset_name=PICTURES,
            data_credit=CREDIT,
            model="tiny",
            output_dir=args.output_dir,
            overwrite_output_dir=args.overwrite_output_dir or holds_a_demo,
            max_train_minutes=args.max_train_minutes,
            max_train_steps=args.max_train_steps,
        )
    )
    sheet = write_sheet(sample_grid(load_pipeline(args.output_dir), 64, 20), args.output_dir, GRID)
    data = {"output_dir": str(args.output_dir), "grid": str(sheet), "steps": result.steps}
    return Report(data, [f"Trained {result.steps:,} steps. Open {sheet}"], is_on_disk=True)
