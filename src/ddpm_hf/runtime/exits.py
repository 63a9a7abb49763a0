"""Keeping a job alive when something beside it fails: its terminal, its logs or its pictures."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from ..errors import first_line

logger = logging.getLogger(__name__)


class _ForgivingStream:
    """Drops what cannot be written, as to a closed terminal, a broken pipe or a full disk."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def forgiving_output() -> Iterator[None]:
    out, err = (stream and _ForgivingStream(stream) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):  # type: ignore[type-var]
        yield


class Extras:
    """Work that a job can do without. Each kind of failure is reported once."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    @contextmanager
    def attempt(self, what: str, expected: type[Exception] | tuple[type[Exception], ...] = Exception) -> Iterator[None]:
        try:
            yield
        except expected as error:
            if what not in self._reported:
                self._reported.add(what)
                logger.warning("Could not %s (%s); going on without that", what, first_line(error))
