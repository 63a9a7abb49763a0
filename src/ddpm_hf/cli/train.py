"""Train a model on your pictures."""

import argparse
import logging
from dataclasses import asdict
from datetime import timedelta

from ..training.config import TrainConfig
from .arguments import Report, add_config, add_data_shorthand, read_config

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_shorthand(parser)
    add_config(parser, TrainConfig)
    group = parser.add_argument_group("accepted from diffusers' example script, with no effect")
    group.add_argument("--enable_xformers_memory_efficient_attention", action="store_true")
    group.add_argument("--local_rank", type=int, metavar="X")


def run(args: argparse.Namespace) -> Report:
    config = read_config(args, TrainConfig)
    if args.enable_xformers_memory_efficient_attention:
        logger.info("Note: xformers is not used; attention runs on PyTorch's own memory-efficient kernels")
    if args.local_rank is not None:
        logger.info("Note: --local_rank is not used; the launcher's LOCAL_RANK is")
    from ..training.run import train

    result = train(config)
    outcome = f"{result.output_dir} was already finished" if result.already_finished else f"Saved {result.output_dir}"
    lines = [f"{outcome} after {result.steps:,} steps in {timedelta(seconds=round(result.seconds))}"]
    if result.held_out_loss is not None:
        lines.append(f"Held-out loss: {result.held_out_loss:.4f}")
    if result.repo_id:
        lines.append(f"Pushed to {result.repo_id}")
    return Report(asdict(result) | {"output_dir": str(result.output_dir)}, lines, is_on_disk=True)
