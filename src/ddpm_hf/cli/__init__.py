"""The `ddpm-hf` command. Commands import the heavy layers only when they run, so `--help` is instant."""

import argparse
import gc
import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial, update_wrapper
from typing import Any, TextIO

from .. import __version__
from ..config.options import Options
from ..config.sampling import SampleConfig
from ..config.training import DistillConfig, TrainConfig
from ..errors import InputError, RunError, first_line, is_out_of_memory, speak_in_flags
from ..runtime.allocator import keep_freed_memory
from ..runtime.exits import forgiving_output, launched_rank
from . import evaluate, models, pictures
from .arguments import Parser, Report, add_config, add_help, read_config
from .short_help import SCREENS

# How long an idle OpenMP thread spins before it sleeps. The default of 300,000 takes the core that another thread
# needs whenever the computer has other work.
SPINS = "500"
MODEL = {"metavar": "MODEL", "help": "a Hub id, a model folder, a run folder or one of its checkpoints"}
DATA = {"metavar": "DATA", "nargs": "?", "help": "short for --dataset_name, which takes folders too"}


def build_parser(train: Callable[[TrainConfig], Any] | None = None) -> argparse.ArgumentParser:
    """Declare every command. Its function is called with its configs, and then its positional arguments but DATA."""
    parser = Parser(prog="ddpm-hf", description="Train, sample, score and share denoising diffusion models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(run: Callable[..., Report], *configs: type[Options], **positional: dict[str, Any]) -> None:
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__, add_help=False)
        names = " ".join(syntax.get("metavar", name.upper()) for name, syntax in positional.items())
        command.usage = f"%(prog)s {names} [flags]".replace("  ", " ")
        add_help(command, SCREENS.get(run.__name__))
        for name, syntax in positional.items():
            command.add_argument(name, **syntax)
        for config in configs:
            add_config(command, config)
        command.add_argument("--json", action="store_true", help="print one JSON object on stdout, all else on stderr")

        def call(args: argparse.Namespace) -> Report:
            # argparse gives every word to a list, where the last is the data unless a flag names that.
            if len(getattr(args, "models", ())) > 1 and not (args.data or args.dataset_name or args.train_data_dir):
                args.data = args.models.pop()
            named = {name: getattr(args, name) for name in positional if name != "data"}
            return run(*(read_config(args, config) for config in configs), **named)

        command.set_defaults(run=call)

    scored = {"metavar": "MODEL...", "nargs": "+", "help": MODEL["help"] + "; or a folder of samples"}
    model_or_run = MODEL | {"help": MODEL["help"] + "; for loss, a run folder"}
    kind = {"choices": pictures.FIGURES, "help": "progressive also writes a GIF; rate-distortion needs data"}
    others = {"metavar": "RUN", "nargs": "*", "help": "for loss, more run folders to compare"}
    add(models.demo, models.DemoOptions)
    add(models.inspect, models.InspectOptions, data=DATA)
    add(update_wrapper(partial(models.train, train), models.train), TrainConfig, models.ScriptOptions, data=DATA)
    add(pictures.sample, SampleConfig, model=MODEL)
    add(evaluate.evaluate, evaluate.EvaluateOptions, models=scored, data=DATA)
    add(models.distill, DistillConfig, model=MODEL)
    add(models.tune, models.TuneOptions, model=MODEL)
    add(pictures.figure, pictures.FigureOptions, kind=kind, model=model_or_run, others=others)
    add(models.push, models.PushOptions, models.CheckOptions, model=MODEL)
    return parser


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the result, also from native code: Gloo greets there."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def main(argv: Sequence[str] | None = None, train: Callable[[TrainConfig], Any] | None = None) -> int:
    """Run a command line, print its result, and return the exit code. A script may give its own `train`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may not exist in a console's code page
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser(train).parse_args(argv)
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


def _tune_process(computes: bool) -> None:
    """Change the settings of the whole process, which a command owns and a library call does not."""
    gc.set_threshold(100_000)  # the collector otherwise takes a sixth of the time that importing diffusers does
    if computes:
        keep_freed_memory()
        os.environ.setdefault("GOMP_SPINCOUNT", SPINS)  # read when torch is imported
    if not sys.stderr.isatty():  # the libraries' bars would fill a log with carriage returns
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    # diffusers still passes huggingface_hub this argument, which users can do nothing about.
    warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")
    # Pillow warns from 89 megapixels, which cameras exceed; `images.decoding` holds the limit.
    warnings.filterwarnings("ignore", ".*decompression bomb")


def _run(args: argparse.Namespace) -> Report | int:
    """Run the command, and return the report to print or else the exit code."""
    from ..runtime.progress import BesideBars

    speaks = launched_rank() == 0
    logger, handler = logging.getLogger("ddpm_hf"), BesideBars()
    level = logger.level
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
        logger.setLevel(level)
    return report if speaks else 0


def _finish(stream: TextIO, text: str) -> bool:
    """Write and flush, and return whether that worked. If not, drop the text, or Python would fail again at exit."""
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True
