"""Ctrl-C, SIGTERM and a closed terminal as a request to save and stop."""

import signal
import threading
from typing import Any, Self

from ..errors import RunError, flag


def how_to_resume() -> str:
    return f"continue with {flag('resume_from_checkpoint', 'latest')}"


class Interrupted(RunError):
    """The run was saved and stopped on a signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


class StopRequest:
    """Repeated signals change nothing: a launcher passes on the one that the terminal has already sent."""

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
