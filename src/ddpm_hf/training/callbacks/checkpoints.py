"""When to write a checkpoint."""

import logging
import shutil
from dataclasses import asdict

from ...pipeline.pipeline import DDPMPipeline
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
        """Say how much disk the run needs."""
        weights = _bytes_of(state.pipeline, ["unet"])
        model = _bytes_of(state.pipeline, list(state.pipeline.components))
        checkpoint = model + weights * (2 if state.settings.optimizer == "muon" else 3)
        steps, every = state.settings.max_train_steps, state.settings.checkpointing_steps
        needs = f"{checkpoint / 1e6:,.0f} MB for each checkpoint"
        if count := self.limit or (steps and every and (steps - state.step) // every):
            needs = f"up to about {((count + 1) * checkpoint + 2 * model) / 1e6:,.0f} MB"
        logger.info(
            "Disk: the run needs %s; %s MB are free", needs, f"{shutil.disk_usage(state.output_dir).free / 1e6:,.0f}"
        )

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
            self.writer.save(task.pipeline, task.exported(), self.trainer.state_dict(), about, self.limit)
            self.saved_step = state.step
            self.due_at = state.seconds + CHECKPOINT_SECONDS
        self._report(state, block)

    def _report(self, state: TrainState, block: bool) -> None:
        if written := self.writer.wait(block):
            state.checkpoint = written
            self.trainer.emit("on_checkpoint")


def _bytes_of(pipeline: DDPMPipeline, parts: list[str]) -> int:
    networks = [getattr(pipeline, name) for name in parts if name != "scheduler"]
    return sum(parameter.nbytes for network in networks for parameter in network.parameters())
