"""Previews and validation."""

import time

from ..state import TrainState
from ..trainer import Trainer
from .base import TrainCallback

FIRST_PREVIEW_SECONDS = 60
PREVIEW_SHARE = 0.02  # of the run's time


def ends_epochs(state: TrainState, epoch_size: int | None, epochs: int | None) -> bool:
    """Whether this step completes a multiple of so many epochs."""
    if not epochs or not epoch_size:
        return False
    span = epochs * epoch_size
    return state.images_seen // span > (state.images_seen - state.settings.pictures_per_step) // span


class Previews(TrainCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.due_at = trainer.state.seconds + FIRST_PREVIEW_SECONDS
        self.shown_step = -1
        self.scores: dict[str, float] = {}  # of that step

    def on_train_begin(self, state: TrainState) -> None:
        if state.step == 0:
            self._validate()

    def on_step_end(self, state: TrainState) -> None:
        epochs = state.settings.save_images_epochs
        is_due = ends_epochs(state, self.trainer.task.epoch_size, epochs) if epochs else state.seconds >= self.due_at
        if is_due and not state.is_ending and self.trainer.is_healthy:
            self.show(state)

    def on_train_end(self, state: TrainState) -> None:
        self.show(state)

    def show(self, state: TrainState) -> None:
        """Preview and validate this step's model, once."""
        if self.shown_step == state.step:
            return
        self.shown_step = state.step
        began = time.perf_counter()
        state.preview = None
        with self.trainer.extras.attempt("draw a preview"):
            state.preview = self.trainer.task.preview()
        if state.preview:
            self.trainer.emit("on_preview")
        self._validate()
        cost = time.perf_counter() - began
        self.due_at = state.seconds + max(FIRST_PREVIEW_SECONDS, cost / PREVIEW_SHARE, state.seconds * PREVIEW_SHARE)

    def _validate(self) -> None:
        self.scores = {}
        with self.trainer.extras.attempt("measure the held-out loss"):
            self.scores = self.trainer.task.validate(self.trainer.task.pipeline)
        if self.scores:
            self.trainer.log(self.scores)
