"""Progress: a bar where someone is watching, and a plain line now and then where stderr is a file."""

import sys
from typing import Any

from tqdm.auto import tqdm

LINE_SECONDS = 30
LINE_FORMAT = "{desc}: {n_fmt} of {total_fmt} after {elapsed}, {remaining} left{postfix}"


def is_watched() -> bool:
    """Whether stderr is a terminal or a notebook."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class _Lines:
    """Turns each redrawing of a bar into a line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress_bar(title: str, total: int | None, **options: Any) -> tqdm:
    """`options` are tqdm's. A short job shows nothing."""
    line = LINE_FORMAT if total else "{desc}: {n_fmt} after {elapsed}{postfix}"
    if is_watched():
        style: dict[str, Any] = {"delay": 1, "leave": False}
    else:
        style = {"delay": LINE_SECONDS, "mininterval": LINE_SECONDS, "maxinterval": 10 * LINE_SECONDS}
        style |= {"file": _Lines(), "bar_format": line, "position": 0, "leave": False}
    return tqdm(**{"desc": title, "total": total} | style | options)
