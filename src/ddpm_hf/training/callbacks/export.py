"""The model at the top of a run's folder, with its card and its samples."""

from pathlib import Path

from PIL import Image

from ...hub.repository import Repository
from ...hub.upload import push_to
from ...runs.names import SAMPLES
from ..facts import record_progress, update_facts
from ..state import TrainState
from ..trainer import Trainer
from .base import TrainCallback
from .checkpoints import Checkpoints
from .previews import Previews, ends_epochs
from .writer import host_copy


class Export(TrainCallback):
    """At the end, and every `save_model_epochs`, when it also pushes to any `repository`."""

    def __init__(
        self, trainer: Trainer, checkpoints: Checkpoints, previews: Previews, repository: Repository | None
    ) -> None:
        self.trainer = trainer
        self.checkpoints = checkpoints
        self.previews = previews
        self.repository = repository

    def on_step_end(self, state: TrainState) -> None:
        is_due = ends_epochs(state, self.trainer.task.epoch_size, state.settings.save_model_epochs)
        if not is_due or state.is_ending or not self.trainer.is_healthy:
            return
        self.trainer.task.check(state)
        writer = self.checkpoints.writer
        if writer.folder.awaits_takeover or self.checkpoints.saved_step == state.step:
            self.checkpoints.save(state, block=True)
        writer.wait()
        self.previews.show(state)
        self._export(state, state.preview, finished=False)
        if self.repository:
            with self.trainer.extras.attempt("push during the run"):
                push_to(self.repository, state.output_dir)

    def on_train_end(self, state: TrainState) -> None:
        self._export(state, state.preview, finished=True)  # before refining, which may take minutes and be interrupted
        is_refined = False
        with self.trainer.extras.attempt("fit the fast sampler"):
            is_refined = self.trainer.task.refine(state.seconds)
        if is_refined:
            self._export(state, None, finished=True)

    def _export(self, state: TrainState, preview: Image.Image | None, finished: bool) -> None:
        task = self.trainer.task
        record_progress(task.pipeline, state)
        pipeline = task.exported().to(task.device)
        samples = task.card_grid(preview)
        scores = self.previews.scores if pipeline is task.pipeline else task.validate(pipeline)
        update_facts(pipeline, finished=finished, **scores)

        def save(staging: Path) -> None:
            host_copy(pipeline).save_pretrained(staging)
            if samples:
                samples.save(staging / SAMPLES)

        self.checkpoints.writer.export(save)
