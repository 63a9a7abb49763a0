"""How a job meets the world around it: its launcher, signals, and a terminal or a log that fails."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, Self, TextIO

from ..errors import RunError, first_line, flag

logger = logging.getLogger(__name__)


def launched_rank() -> int:
    """Return this process's place among those of a launcher or of MPI, before Accelerate has been imported."""
    names = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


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


def how_to_resume() -> str:
    return f"continue with {flag('resume_from_checkpoint', 'latest')}"


class Interrupted(RunError):
    """The run was saved and stopped on a signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number

    def _render_traceback_(self) -> list[str]:
        """Show only the message in a notebook."""
        return [f"Interrupted: {self}"]


class StopRequest:
    """Turns Ctrl-C, SIGTERM and a closed terminal into a request to save and stop.

    Repeated signals change nothing: a launcher passes on the one that the terminal has already sent.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Windows has no SIGHUP, and under `nohup` it is meant to be ignored.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            for number in numbers:
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: object) -> None:
        self.signal_number = number
