"""Train a model on your pictures."""

import argparse
import logging
from dataclasses import asdict, dataclass, fields
from datetime import timedelta
from typing import TYPE_CHECKING

from ..config.options import Options, option
from ..config.training import TrainConfig
from .arguments import Report, add_config, add_data_shorthand, read_config

if TYPE_CHECKING:
    from ..training.run import TrainResult

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ScriptOptions(Options):
    enable_xformers_memory_efficient_attention: bool = option(
        False,
        "xformers is not used; attention runs on PyTorch's own memory-efficient kernels",
        group="accepted from diffusers' example script, with no effect",
    )
    local_rank: int | None = option(None, "--local_rank is not used; the launcher's LOCAL_RANK is")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_shorthand(parser)
    add_config(parser, TrainConfig)
    add_config(parser, ScriptOptions)


def run(args: argparse.Namespace) -> Report:
    config = read_config(args, TrainConfig)
    for spec in fields(ScriptOptions):
        if getattr(args, spec.name) is not spec.default:
            logger.info("Note: %s", spec.metadata["help"])
    from .. import train

    return report(train(config))


def report(result: "TrainResult") -> Report:
    outcome = f"{result.output_dir} was already finished" if result.already_finished else f"Saved {result.output_dir}"
    lines = [f"{outcome} after {result.steps:,} steps in {timedelta(seconds=round(result.seconds))}"]
    if result.held_out_loss is not None:
        lines.append(f"Held-out loss: {result.held_out_loss:.4f}")
    if result.repo_id:
        lines.append(f"Pushed to {result.repo_id}")
    return Report(asdict(result), lines, is_on_disk=True)
