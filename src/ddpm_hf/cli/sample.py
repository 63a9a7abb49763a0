"""Draw pictures from a model, or change one with it."""

import argparse
from dataclasses import asdict

from ..config.sampling import SampleConfig
from .arguments import Report, add_config, add_model, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_config(parser, SampleConfig)


def run(args: argparse.Namespace) -> Report:
    config = read_config(args, SampleConfig)
    from ..pipeline.sample import sample

    result = sample(args.model, config)
    return Report(asdict(result), [f"Wrote {result.count:,} pictures and {result.grid}"], is_on_disk=True)
