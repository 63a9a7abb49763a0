"""The `ddpm-hf` command. Command files import the heavy layers only in `run`, so `--help` is instant."""

import argparse
import gc
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from .. import __version__
from ..errors import InputError, RunError, first_line
from . import demo, evaluate, figure, inspect, push, sample, train, tune
from .arguments import Parser

COMMANDS = (demo, inspect, train, sample, evaluate, tune, figure, push)


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="ddpm-hf", description="Train, sample, score and share denoising diffusion models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument(
            "--json", action="store_true", help="print one JSON object on stdout, all else on stderr"
        )
        subparser.set_defaults(run=command.run)
    return parser


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """For native code too: Gloo greets on stdout, which is kept for the result."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    speaks = os.environ.get("RANK", "0") == "0"
    logger, handler = logging.getLogger("ddpm_hf"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if speaks else logging.ERROR)
    gc.set_threshold(100_000)  # the collector otherwise takes a sixth of the time that importing diffusers does
    try:
        with _stdout_to_stderr():
            report = args.run(args)
    except (InputError, RunError, OSError, MemoryError) as error:
        print(f"ddpm-hf: {first_line(error)}", file=sys.stderr)
        return getattr(error, "exit_code", 2)
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
    if speaks:
        print(json.dumps(report.data) if args.json else "\n".join(report.lines))
    return 0
