"""Train a student that makes a model's pictures in a few steps."""

import argparse

from ..config.training import DistillConfig
from .arguments import Report, add_config, add_model, read_config
from .train import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_config(parser, DistillConfig)


def run(args: argparse.Namespace) -> Report:
    config = read_config(args, DistillConfig)
    from .. import distill

    return report(distill(args.model, config))
