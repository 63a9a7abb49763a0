"""Errors that the command line prints as one line, and the checks that raise them."""

import math
import re
import shlex
from collections.abc import Collection
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

_speaks_in_flags = False


class InputError(ValueError):
    """Something that the user gave cannot be used; the message names it and the way out."""


class RunError(RuntimeError):
    """A job that started could not finish; the message says what was kept and what to do."""

    exit_code = 1


class UnsavedError(RunError):
    """A run's newest state cannot be saved, or is not worth saving."""


def speak_in_flags(on: bool) -> None:
    """Have messages name settings as flags. The command line turns this on while a command runs."""
    global _speaks_in_flags
    _speaks_in_flags = on


def speaks_in_flags() -> bool:
    return _speaks_in_flags


def flag(name: str, value: object = None) -> str:
    """Write a setting as its caller would: `--seed 3` on the command line, and `seed=3` in Python."""
    if not _speaks_in_flags:
        return name if value is None else f"{name}={value!r}"
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}" if value is None else f"--{name} {shlex.quote(str(value))}"


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")


def check_range(name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """Require a finite number with low <= value <= high."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and low <= value <= high):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a {'whole ' if whole else ''}number {bounds}; got {value!r}")


def first_line(error: BaseException) -> str:
    """Shorten a library's error to one line, to quote in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def server_reason(error: BaseException) -> str:
    """Return the Hub's own words for an error on one line, or else the error's first line."""
    return " ".join((getattr(error, "server_message", None) or first_line(error)).split())


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether memory ran out. PyTorch's allocators, oneDNN and CUDA's libraries each say so in their own words."""
    signs = r"out.of.(device.)?memory|can't allocate memory|not enough memory|bad_alloc|alloc(ation)?_failed"
    signs += "|could not create a primitive$"
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(re.search(signs, str(error), re.IGNORECASE))
    )


def require_extra(module: str, extra: str) -> None:
    if find_spec(module) is None:
        package = module.replace("_", "-")
        raise InputError(f"this needs {package}, from ddpm-hf's `{extra}` extra: pip install {package}")
