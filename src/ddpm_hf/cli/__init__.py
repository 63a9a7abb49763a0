"""The `ddpm-hf` command. Command files import the heavy layers only in `run`, so `--help` is instant."""

import argparse
import gc
import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from .. import __version__
from ..errors import InputError, RunError, first_line, is_out_of_memory, speak_in_flags
from ..runtime.allocator import keep_freed_memory
from ..runtime.exits import forgiving_output, launched_rank
from . import demo, distill, evaluate, figure, inspect, push, sample, train, tune
from .arguments import Parser, Report

COMMANDS = (demo, inspect, train, sample, evaluate, distill, tune, figure, push)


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
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may not exist in a console's code page
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    with forgiving_output():
        outcome = _run(args)
    if isinstance(outcome, int):
        _finish(sys.stdout, "")
        _finish(sys.stderr, "")
        return outcome
    text = json.dumps(outcome.data, default=os.fspath) if args.json else "\n".join(outcome.lines)
    is_printed = _finish(sys.stdout, f"{text}\n")
    _finish(sys.stderr, "" if is_printed else "ddpm-hf: cannot write the result to stdout\n")
    return 0 if is_printed or outcome.is_on_disk else 1


class _BesideBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm.auto import tqdm

        with tqdm.external_write_mode(sys.stderr):
            print(self.format(record), file=sys.stderr, flush=True)


def _tune_process(computes: bool) -> None:
    """A command owns its process; a library call does not, and changes none of this."""
    gc.set_threshold(100_000)  # the collector otherwise takes a sixth of the time that importing diffusers does
    if computes:
        keep_freed_memory()
    if not sys.stderr.isatty():  # the libraries' bars would fill a log with carriage returns
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    # diffusers still passes huggingface_hub this argument, which users can do nothing about.
    warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")
    # Pillow warns from 89 megapixels, which cameras exceed; `images.decoding` holds the limit.
    warnings.filterwarnings("ignore", ".*decompression bomb")


def _run(args: argparse.Namespace) -> Report | int:
    """The report to print, or else the exit code."""
    speaks = launched_rank() == 0
    logger, handler = logging.getLogger("ddpm_hf"), _BesideBars()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if speaks else logging.ERROR)
    _tune_process(computes="device" in args)
    speak_in_flags(True)
    try:
        with _stdout_to_stderr():
            report = args.run(args)
    except (InputError, RuntimeError, OSError, MemoryError) as error:
        if is_out_of_memory(error):
            print("ddpm-hf: out of memory; use a smaller batch size, --resolution or network", file=sys.stderr)
        elif isinstance(error, InputError | RunError | OSError):
            print(f"ddpm-hf: {first_line(error)}", file=sys.stderr)
        else:
            raise
        return getattr(error, "exit_code", 2)
    except KeyboardInterrupt:
        return 130
    finally:
        speak_in_flags(False)
        logger.removeHandler(handler)
    return report if speaks else 0


def _finish(stream: TextIO, text: str) -> bool:
    """Returns whether it could be written. What cannot is dropped, or Python would fail on it again as it exits."""
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True
