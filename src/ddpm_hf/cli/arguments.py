"""What the commands share: flags from a config class, and the shape of a result."""

import argparse
from collections import defaultdict
from dataclasses import Field, fields
from typing import Any, NamedTuple, NoReturn

from ..config.options import Options, value_types
from ..errors import InputError

LAST_GROUPS = ("model files", "hardware", "publishing")


class Report(NamedTuple):
    """A command's result: `data` for --json, and otherwise `lines`."""

    data: dict[str, Any]
    lines: list[str]
    is_on_disk: bool = False  # so the command has succeeded even if this cannot be printed


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the usage."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.suggest_on_error = True

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def add_help(parser: argparse.ArgumentParser, screen: str | None) -> None:
    """Add `--help` with every flag, and `-h`, which prints `screen` if there is one."""

    class ShortHelp(argparse.Action):
        def __call__(self, *given: Any, **options: Any) -> None:
            print(f"{screen}\n\n--help lists every flag.")
            parser.exit()

    if screen:
        parser.add_argument("-h", action=ShortHelp, nargs=0, help="show examples and the main flags")
    parser.add_argument(*["-h"] * (not screen), "--help", action="help", help="show every flag")


def add_config(parser: argparse.ArgumentParser, config: type[Options]) -> None:
    """Add a flag for each field."""
    groups: dict[str | None, list[Field]] = defaultdict(list)
    title = None
    for spec in _flags(config):
        title = spec.metadata["group"] or title
        groups[title].append(spec)
    for title in sorted(groups, key=lambda title: title in LAST_GROUPS):
        group = parser.add_argument_group(title) if title else parser
        for spec in groups[title]:
            group.add_argument(f"--{spec.name}", default=spec.default, help=_help(spec), **_syntax(spec))


def read_config(args: argparse.Namespace, config: type[Options]) -> Options:
    """Build a config from its flags, and from the shorthand DATA."""
    values = {spec.name: getattr(args, spec.name) for spec in _flags(config)}
    if getattr(args, "data", None) is not None and "dataset_name" in values:
        if values["dataset_name"] or values["train_data_dir"]:
            raise InputError(f"the data is named twice: as {args.data} and by a flag")
        values["dataset_name"] = args.data
    return config(**values)


def _flags(config: type[Options]) -> list[Field]:
    return [spec for spec in fields(config) if spec.metadata["help"]]


def _help(spec: Field) -> str:
    text, default = spec.metadata["help"].replace("%", "%%"), spec.metadata["default"]
    return text if default is None or default is False else f"{text} (default: {default})"


def _syntax(spec: Field) -> dict[str, Any]:
    kinds, is_list = value_types(spec)
    if bool in kinds:
        return {"action": "store_true" if spec.default is False else argparse.BooleanOptionalAction}
    choices = spec.metadata["choices"]
    metavar = None if choices else "X"
    return {"type": kinds[0], "choices": choices, "metavar": metavar, "nargs": "+" if is_list else None}
