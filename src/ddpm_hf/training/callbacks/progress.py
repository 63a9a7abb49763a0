"""Telling the user how a run is going."""

import logging
from datetime import timedelta

from ...runtime.progress import progress_bar
from ..state import TrainState
from .base import TrainCallback

logger = logging.getLogger(__name__)

# The estimate of a run's length leaves out its first steps, which are slow, and then times it for a while.
WARM_UP_STEPS = 3
TIMED_SECONDS = 3


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def announce(state: TrainState, message: str) -> None:
    logger.info("[%s] Step %s: %s", clock(state.seconds), f"{state.step:,}", message)


class Progress(TrainCallback):
    def __init__(self) -> None:
        self.bar = None
        self.timed_from: tuple[int, float] | None = None  # a step and its time
        self.has_estimated = False

    def on_train_begin(self, state: TrainState) -> None:
        self.first_step = state.step
        total = state.settings.max_train_steps or state.step + 1
        self.bar = progress_bar("Training", total, initial=state.step, unit="step", smoothing=0.1)

    def on_step_end(self, state: TrainState) -> None:
        if self.bar is not None:
            if state.settings.max_train_minutes:
                self.bar.total = max(state.step, round(state.step / state.progress))
            self.bar.update()
        if state.step == self.first_step + WARM_UP_STEPS:
            self.timed_from = state.step, state.seconds
        elif self.timed_from and not self.has_estimated and state.seconds - self.timed_from[1] >= TIMED_SECONDS:
            self._estimate(state, (state.step - self.timed_from[0]) / (state.seconds - self.timed_from[1]))

    def on_log(self, state: TrainState) -> None:
        if "loss" in state.logs and self.bar is not None:
            self.bar.set_postfix(loss=f"{state.logs['loss']:.4f}", refresh=False)
        if "held_out_loss" in state.logs:
            announce(state, f"held-out loss {state.logs['held_out_loss']:.4f}")

    def on_preview(self, state: TrainState) -> None:
        announce(state, f"new preview in {state.output_dir / 'previews'}")

    def on_checkpoint(self, state: TrainState) -> None:
        announce(state, f"saved {state.checkpoint}")

    def on_stop(self, state: TrainState) -> None:
        self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def _estimate(self, state: TrainState, steps_per_second: float) -> None:
        self.has_estimated = True
        steps, minutes = state.settings.max_train_steps, state.settings.max_train_minutes
        left = [(steps - state.step) / steps_per_second] if steps else []
        left += [60 * minutes - state.seconds] if minutes else []
        announce(state, f"{steps_per_second:.3g} steps a second, so about {clock(max(0, min(left)))} to go")
