"""Config fields that carry their own help, so that a flag and its Python name are written once."""

from collections.abc import Sequence
from dataclasses import field, fields
from typing import Any

from .errors import check_choice, check_range


def option(
    default: Any,
    help: str,
    *,
    choices: Sequence[Any] | None = None,
    within: tuple[float, ...] | None = None,
    group: str | None = None,
) -> Any:
    """`within` is (lowest,) or (lowest, highest). `group` starts a new heading in `--help`."""
    return field(default=default, metadata={"help": help, "choices": choices, "within": within, "group": group})


def check_options(config: Any) -> None:
    for spec in fields(config):
        value = getattr(config, spec.name)
        if value is not None and spec.metadata["choices"]:
            check_choice(f"--{spec.name}", value, spec.metadata["choices"])
        if value is not None and spec.metadata["within"]:
            check_range(f"--{spec.name}", value, *spec.metadata["within"], whole=spec.type in (int, int | None))
