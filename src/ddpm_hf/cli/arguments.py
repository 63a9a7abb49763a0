"""What the commands share: flags from a config class, and the shape of a result."""

import argparse
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar, get_args

from ..choices import PICKLE_HELP
from ..errors import InputError

Config = TypeVar("Config")
MODEL_HELP = "a Hub id, a model folder, a run folder or one of its checkpoints"


class Report(NamedTuple):
    data: dict[str, Any]
    lines: list[str]
    is_on_disk: bool = False  # so the command has succeeded even if this cannot be printed


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}; got {text}")
        return int(text)

    return whole_number


def path(text: str) -> Path:
    """A shell leaves `~` alone after `--flag=`."""
    if not text.strip():
        raise argparse.ArgumentTypeError("is empty, as when a shell variable is not set")
    return Path(os.path.expanduser(text))


def add_config(parser: argparse.ArgumentParser, config: type) -> None:
    group: Any = parser
    for spec in fields(config):
        about, kinds = spec.metadata, get_args(spec.type) or (spec.type,)
        if about["group"]:
            group = parser.add_argument_group(about["group"])
        shows_default = about["default"] is not None and about["default"] is not False
        text = about["help"].replace("%", "%%") + (f" (default: {about['default']})" if shows_default else "")
        if bool in kinds:
            how: dict[str, Any] = {"action": "store_true" if spec.default is False else argparse.BooleanOptionalAction}
        else:
            how = {"type": kinds[0], "choices": about["choices"], "metavar": None if about["choices"] else "X"}
        group.add_argument(f"--{spec.name}", default=spec.default, help=text, **how)


def add_model(parser: argparse.ArgumentParser, more: str = "") -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP + more)
    parser.add_argument("--allow_pickle", action="store_true", help=PICKLE_HELP)


def add_data_shorthand(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", metavar="DATA", help="short for --dataset_name, which takes folders too")


def read_config(args: argparse.Namespace, config: type[Config]) -> Config:
    values = {spec.name: getattr(args, spec.name) for spec in fields(config)}  # type: ignore[arg-type]
    if getattr(args, "data", None) is not None:
        if values["dataset_name"] or values["train_data_dir"]:
            raise InputError(f"the data is named twice: as {args.data} and by a flag")
        values["dataset_name"] = args.data
    return config(**values)
