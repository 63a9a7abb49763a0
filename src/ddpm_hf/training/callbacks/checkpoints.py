"""When to write a checkpoint."""

import logging
import math
import shutil
from dataclasses import asdict

from torch import nn

from ..facts import record_progress
from ..state import TrainState
from ..trainer import Trainer
from .base import TrainCallback
from .writer import CheckpointWriter

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 600
TIMED_CHECKPOINTS_KEPT = 3


class Checkpoints(TrainCallback):
    """With `waits`, each is on disk before the next step, so that `on_checkpoint` sees the step that it holds."""

    def __init__(self, trainer: Trainer, writer: CheckpointWriter, waits: bool) -> None:
        self.trainer = trainer
        self.writer = writer
        self.waits = waits
        state, settings = trainer.state, trainer.state.settings
        is_timed = not settings.checkpointing_steps
        self.limit = settings.checkpoints_total_limit or (TIMED_CHECKPOINTS_KEPT if is_timed else None)
        self.saved_step = state.step if writer.folder.has_checkpoint(state.step) else -1
        self.due_at = state.seconds + CHECKPOINT_SECONDS

    def on_train_begin(self, state: TrainState) -> None:
        free = shutil.disk_usage(state.output_dir).free
        logger.info("Disk: the run needs %s; %s are free", self._disk_needs(state), _megabytes(free))

    def on_step_end(self, state: TrainState) -> None:
        self._report(state, block=False)
        every = state.settings.checkpointing_steps
        is_due = state.step % every == 0 if every else state.seconds >= self.due_at
        # While steps are failing, a new checkpoint would only push out a better one.
        if is_due and not state.is_ending and self.trainer.is_healthy:
            self.save(state, block=self.waits)

    def on_stop(self, state: TrainState) -> None:
        self.save(state, block=True)

    def save(self, state: TrainState, block: bool) -> None:
        """A checkpoint of this step, once."""
        if self.saved_step != state.step:
            self._report(state, block=True)
            task = self.trainer.task
            record_progress(task.pipeline, state)
            position = {"step": state.step, "seen": state.images_seen, "seconds": state.seconds}
            about = position | {"settings": asdict(state.settings), "data": task.identity()}
            tensors, failure = self.trainer.state_dict()
            self.writer.save(task.pipeline, task.exported(), tensors, about, self.limit)
            self.saved_step = state.step
            self.due_at = state.seconds + CHECKPOINT_SECONDS
            if failure:
                self._report(state, block=True)
                raise failure
        self._report(state, block)

    def _disk_needs(self, state: TrainState) -> str:
        """A new checkpoint, and a new model at the top, are written before the old ones go."""
        weights = _bytes_of(state.pipeline.unet)
        in_model, in_state = self.trainer.task.further_networks
        model = weights * (1 + in_model) + _bytes_of(state.pipeline.vqvae)
        checkpoint = model + weights * (in_state + (2 if state.settings.optimizer == "muon" else 3))
        steps, every = state.settings.max_train_steps, state.settings.checkpointing_steps
        if self.limit is None and not (steps and every):
            return f"{_megabytes(checkpoint)} for each checkpoint"
        count = self.limit or math.ceil(((steps or 0) - state.step) / (every or 1))
        return f"up to about {_megabytes((count + 1) * checkpoint + 2 * model)}"

    def _report(self, state: TrainState, block: bool) -> None:
        if written := self.writer.wait(block):
            state.checkpoint = written
            self.trainer.emit("on_checkpoint")


def _bytes_of(network: nn.Module | None) -> int:
    return sum(parameter.nbytes for parameter in network.parameters()) if network else 0


def _megabytes(size: int) -> str:
    return f"{math.ceil(size / 1e6):,} MB"
