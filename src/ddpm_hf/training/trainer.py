"""The training loop, and the events that it sends to callbacks."""

import logging
import time

import safetensors.torch
import torch
from torch import Tensor

from ..errors import RunError, UnsavedError, first_line, flag
from ..runtime.exits import Extras
from ..runtime.processes import Processes
from .callbacks.base import TrainCallback
from .interrupts import Interrupted, StopRequest, how_to_resume
from .state import TrainState
from .step import Stepper
from .tasks.base import Task

logger = logging.getLogger(__name__)

# Enough for fp16's loss scale to halve its way down to one that works.
MAX_BAD_STREAK = 20
MAX_BAD_AT_THE_END = 3
# Processes agree on the clock and on stopping about this often, since each time the host waits for its device.
AGREEMENT_SECONDS = 0.5
CALLBACK_PREFIX = "callbacks/"


def tensors_under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _storable(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the host, which safetensors has been seen to take."""
    tensors = {
        prefix + name: torch.as_tensor(value).detach().to("cpu", copy=True).contiguous()
        for name, value in state.items()
    }
    safetensors.torch.save(tensors)
    return tensors


class Trainer:
    """Advances `state` to the end of the run. Only the first process has callbacks.

    With `agrees_every_step`, a request to stop reaches all processes at the very step at which it was made.
    """

    def __init__(self, stepper: Stepper, state: TrainState, agrees_every_step: bool) -> None:
        self.stepper = stepper
        self.task: Task = stepper.task
        self.processes: Processes = stepper.processes
        self.state = state
        self.callbacks: list[TrainCallback] = []
        self.extras = Extras()
        self._agrees_every_step = agrees_every_step
        self._next_agreement = 0
        self._window: list[dict[str, Tensor | float]] = []  # the steps since the last line of the log
        self._window_start = state.seconds

    def emit(self, hook: str) -> None:
        for callback in self.callbacks:
            was_asked = self.state.should_stop
            getattr(callback, hook)(self.state)
            self.state.should_stop = was_asked or bool(self.state.should_stop)  # one cannot take back another's request

    def log(self, values: dict[str, float]) -> None:
        self.state.logs = values
        self.emit("on_log")

    @property
    def is_healthy(self) -> bool:
        """Whether the last step was finite. This waits for the device."""
        return not self.stepper.updater.bad_streak > 0

    def state_dict(self) -> tuple[dict[str, Tensor], RunError | None]:
        """All that a resume needs beside the pipeline, and the error of any callback whose state is left out."""
        tensors, failure = self.stepper.updater.state_dict(), None
        for prefix, callback in self._named_callbacks().items():
            try:
                tensors |= _storable(prefix, callback.state_dict())
            except Exception as error:  # raised once the weights are safe
                failure = RunError(
                    f"step {self.state.step} was saved without the state of {type(callback).__name__}, which cannot "
                    f"be stored: {first_line(error)}"
                )
                failure.__cause__ = error
        return tensors, failure

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        own = {name: value for name, value in tensors.items() if not name.startswith(CALLBACK_PREFIX)}
        self.stepper.updater.load_state_dict(own)
        for prefix, callback in self._named_callbacks().items():
            if part := tensors_under(prefix, tensors):
                callback.load_state_dict(part)

    def _named_callbacks(self) -> dict[str, TrainCallback]:
        """By class, and by order among those of one class."""
        kinds = [type(callback).__name__ for callback in self.callbacks]
        prefixes = [f"{CALLBACK_PREFIX}{kind}.{kinds[:index].count(kind)}/" for index, kind in enumerate(kinds)]
        return dict(zip(prefixes, self.callbacks))

    def run(self) -> None:
        """Take the steps, and let the callbacks save on every way out."""
        state = self.state
        first_step = state.step
        with StopRequest() as stop:
            try:
                self.emit("on_train_begin")
                self._take_steps(stop)
                if self.processes.is_main and not state.interrupted:
                    self.task.check(state)
            except UnsavedError:
                raise
            except BaseException:
                state.interrupted = True
                if state.step > first_step and self.stepper.is_between_steps:
                    with self.extras.attempt("save after the error"):
                        self.emit("on_stop")
                        if self.processes.is_main:
                            logger.warning("Saved at step %d; %s", state.step, how_to_resume())
                raise
            self.emit("on_stop")
            # All wait for the save, since a launcher kills the rest when one process exits.
            if signal_number := int(self.processes.largest(stop.signal_number)[0]):
                raise Interrupted(f"stopped and saved at step {state.step}; {how_to_resume()}", signal_number)
        self.emit("on_train_end")

    def _take_steps(self, stop: StopRequest) -> None:
        state = self.state
        clock_start = time.perf_counter() - state.seconds
        agreed_seconds = state.seconds
        signal_number, should_stop = 0, self.processes.largest(state.should_stop)[0]
        while not (signal_number or should_stop) and state.settings.progress(state.step, agreed_seconds) < 1:
            progress = state.settings.progress(state.step, agreed_seconds)
            self._window.append(self.stepper.step(state.step + 1, state.images_seen, progress))
            state.step += 1
            state.images_seen += state.settings.pictures_per_step
            self.stepper.is_between_steps = True
            state.seconds = time.perf_counter() - clock_start
            state.interrupted = bool(stop.signal_number)
            if state.step % state.settings.logging_steps == 0:
                self._log_window()
                self._check_streak(MAX_BAD_STREAK)
            self.emit("on_step_end")
            if state.step >= self._next_agreement or state.step == state.settings.max_train_steps:
                agreed_seconds, signal_number, should_stop = self._agree(stop)
        state.seconds = agreed_seconds
        state.interrupted = bool(signal_number)
        if self._window:
            self._log_window()
        # A run that ends here must have taken a good step, or it might replace a model with nothing.
        self._check_streak(max(1, min(state.step, MAX_BAD_STREAK if state.progress < 1 else MAX_BAD_AT_THE_END)))

    def _agree(self, stop: StopRequest) -> tuple[float, int, float]:
        """The clock, the signal and the wish to stop, the same in every process."""
        state = self.state
        seconds, signal_number, should_stop = self.processes.largest(
            state.seconds, stop.signal_number, state.should_stop
        )
        if self.processes.count > 1 and not self._agrees_every_step:
            self._next_agreement = state.step + int(AGREEMENT_SECONDS * state.step / seconds)
        return seconds, int(signal_number), should_stop

    def _log_window(self) -> None:
        """Means over the steps since the last line. This is where the host waits for the device."""
        state, window = self.state, self._window
        rows = [torch.stack([torch.as_tensor(step["loss"]), torch.as_tensor(step["grad_norm"])]) for step in window]
        measured = self.processes.mean(torch.stack(rows)).cpu()
        is_finite = measured.isfinite().all(1)
        loss, grad_norm = measured[is_finite].mean(0).tolist()
        pictures = len(window) * state.settings.pictures_per_step
        values = {
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": float(window[-1]["lr"]),
            "ema_decay": float(window[-1]["ema_decay"]),
            "skipped_steps": int((~is_finite).sum()),
            "seconds": state.seconds,
            "images_per_second": pictures / max(state.seconds - self._window_start, 1e-9),
        }
        if self.task.epoch_size:
            values["epoch"] = state.images_seen / self.task.epoch_size
        self._window = []
        self._window_start = state.seconds
        self.log(values)

    def _check_streak(self, limit: int) -> None:
        if (streak := int(self.stepper.updater.bad_streak)) >= limit:
            raise UnsavedError(
                f"the loss or its gradient was not finite (NaN or inf) in the {streak} steps up to {self.state.step}; "
                f"none of them reached the weights. Lower {flag('learning_rate')}, or use "
                f"{flag('mixed_precision', 'no')}, and resume"
            )
