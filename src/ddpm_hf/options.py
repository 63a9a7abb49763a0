"""Config fields that carry their own help, so that a flag and its Python name are written once."""

import os
from collections.abc import Sequence
from dataclasses import field, fields
from pathlib import Path
from typing import Any, get_args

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
    about = {"help": help, "choices": choices, "within": within, "group": group, "default": default}
    return field(default=default, metadata=about)


def kept_option(default: Any, help: str, **more: Any) -> Any:
    """An `option` that is None when left out, so that a resumed run can tell and keep its own value."""
    return field(default=None, metadata=option(default, help, **more).metadata)


def check_options(config: Any) -> None:
    """Also expands `~` in paths, which a shell leaves alone after `--flag=`."""
    for spec in fields(config):
        value = getattr(config, spec.name)
        if value is not None and Path in get_args(spec.type):
            expanded = os.path.expanduser(value)
            object.__setattr__(config, spec.name, expanded if isinstance(value, str) else Path(expanded))
        if value is not None and spec.metadata["choices"]:
            check_choice(f"--{spec.name}", value, spec.metadata["choices"])
        if value is not None and spec.metadata["within"]:
            check_range(f"--{spec.name}", value, *spec.metadata["within"], whole=spec.type in (int, int | None))
