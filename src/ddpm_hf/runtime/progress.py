"""What a user sees of a job: its messages, its progress bars, and its results in a notebook."""

import html
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from tqdm.auto import tqdm

LINE_SECONDS = 30
LINE_FORMAT = "{desc}: {n_fmt} of {total_fmt} after {elapsed}, {remaining} left{postfix}"


class BesideBars(logging.Handler):
    """Prints log lines without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(sys.stderr):
            print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def showing_messages(speaks: bool) -> Iterator[None]:
    """Show our messages at level INFO meanwhile, unless the program has chosen a level for them."""
    logger = logging.getLogger("ddpm_hf")
    with ExitStack() as cleanup:
        if speaks and logger.level == logging.NOTSET and logger.getEffectiveLevel() == logging.WARNING:
            logger.setLevel(logging.INFO)
            cleanup.callback(logger.setLevel, logging.NOTSET)
            if not logger.hasHandlers():
                logger.addHandler(handler := BesideBars())
                cleanup.callback(logger.removeHandler, handler)
        yield


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def html_table(rows: Iterable[Sequence[str]]) -> str:
    """Return a table for a notebook. The first row is the heading."""
    lines = []
    for number, row in enumerate(rows):
        tag = "td" if number else "th"
        lines.append("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row))
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def is_in_notebook() -> bool:
    return "ipykernel" in sys.modules


def is_watched() -> bool:
    """Tell whether stderr is a terminal or a notebook."""
    return is_in_notebook() or bool(sys.stderr and sys.stderr.isatty())


class _Lines:
    """Turns each redrawing of a bar into a line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress_bar(title: str, total: int | None, **options: Any) -> tqdm:
    """Return a bar, which writes a line now and then if stderr is a file. `options` are tqdm's."""
    line = LINE_FORMAT if total else "{desc}: {n_fmt} after {elapsed}{postfix}"
    if is_watched():
        style: dict[str, Any] = {"delay": 1, "leave": False}
    else:
        style = {"delay": LINE_SECONDS, "mininterval": LINE_SECONDS, "maxinterval": 10 * LINE_SECONDS}
        style |= {"file": _Lines(), "bar_format": line, "position": 0, "leave": False}
    return tqdm(**{"desc": title, "total": total} | style | options)
