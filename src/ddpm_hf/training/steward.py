"""All that the first process does beside training: logs, previews, checkpoints and the export."""

import logging
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..classes import Row
from ..exits import Extras
from ..hub.export import PREVIEW_STEPS, sample_grid
from ..hub.repository import Repository
from ..hub.upload import push_to
from ..notes import read_note, write_note
from ..objectives import error_ratio, output_error
from ..pipeline import DDPMPipeline
from ..runs.names import SAMPLES
from ..runs.run_folder import RunFolder
from ..samplers.tuning import USUAL_COUNTS, USUAL_PICTURES, evaluations_to_tune
from ..seeds import Purpose, addressed_generator
from .checkpoints import CheckpointWriter, host_copy
from .corpus import Corpus
from .journal import Journal
from .learner import Learner

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS, TIMED_CHECKPOINTS_KEPT = 600, 3
FIRST_PREVIEW_SECONDS, PREVIEW_SHARE, TUNING_SHARE = 60, 0.02, 0.05


@dataclass
class Position:
    step: int = 0
    seen: int = 0  # pictures; kept apart from the step because the batch may change on resume
    seconds: float = 0.0


class Steward:
    def __init__(
        self,
        learner: Learner,
        pipeline: DDPMPipeline,
        corpus: Corpus,
        at: Position,
        data: dict[str, Any],
        folder: RunFolder,
        repository: Repository | None,
    ) -> None:
        self.learner, self.pipeline, self.corpus, self.at, self.data = learner, pipeline, corpus, at, data
        self.settings = settings = learner.settings
        self.folder, self.repository, self.extras = folder, repository, Extras()
        self.journal = Journal(learner.accelerator, folder, settings, self.extras)
        limit = settings.checkpoints_total_limit or (None if settings.checkpointing_steps else TIMED_CHECKPOINTS_KEPT)
        self.writer = CheckpointWriter(folder, limit, repository.id if repository else settings.hub_model_id)
        self.saved_step = at.step if folder.has_checkpoint(at.step) else -1
        self.checkpoint_due, self.preview_due = (at.seconds + CHECKPOINT_SECONDS, at.seconds + FIRST_PREVIEW_SECONDS)
        self.held_out_loss: float | None = None
        self.seconds_per_evaluation = math.inf
        pipeline.set_progress_bar_config(disable=True)

    def after_step(self) -> None:
        settings, at = self.settings, self.at
        self.writer.wait(block=False)
        every = settings.checkpointing_steps
        exports = self._ends_epochs(settings.save_model_epochs)
        due = at.step % every == 0 if every else at.seconds >= self.checkpoint_due
        due = due or (exports and self.folder.awaits_takeover)
        previews = (
            self._ends_epochs(settings.save_images_epochs)
            if settings.save_images_epochs
            else at.seconds >= self.preview_due
        )
        # While steps are failing, a new checkpoint would only push out a better one.
        if not (due or exports or previews) or self.learner.updater.bad_streak > 0:
            return
        if due:
            self._checkpoint()
        samples = self._preview() if previews or exports else None
        if exports:
            self.writer.wait()
            with self.extras.attempt("export and push during the run"):
                self._export(samples)
                if self.repository:
                    push_to(self.repository, self.folder.root)

    def save(self) -> None:
        """A checkpoint of this step, on disk."""
        self._checkpoint()
        self.writer.wait()

    def finish(self) -> None:
        samples = self._preview()
        self._export(samples, finished=True)  # before tuning too, which takes minutes and may be interrupted
        cost = evaluations_to_tune(USUAL_COUNTS, USUAL_PICTURES) * self.seconds_per_evaluation
        if self.settings.tune or (self.settings.tune is None and cost < TUNING_SHARE * self.at.seconds):
            logger.info("Fitting the fast sampler, in about %.0f s", cost)
            with self.extras.attempt("fit the fast sampler"):
                self.pipeline.tune()
                self._export(self._samples(), finished=True)

    def close(self) -> None:
        try:
            self.writer.wait()
        finally:
            self.journal.close()

    def _checkpoint(self) -> None:
        if self.saved_step != self.at.step:
            self._update_note(held_out_loss=None)
            state = vars(self.at) | {"settings": asdict(self.settings), "data": self.data}
            self.writer.save(self.pipeline, self.learner.updater.tensors(), state)
            self.saved_step, self.checkpoint_due = self.at.step, self.at.seconds + CHECKPOINT_SECONDS

    def _ends_epochs(self, epochs: int | None) -> bool:
        span = (epochs or math.inf) * len(self.corpus.members)
        return self.at.seen // span > (self.at.seen - self.settings.pictures_per_step) // span

    def _samples(self) -> Image.Image:
        return sample_grid(self.pipeline, self.settings.eval_batch_size, self.settings.ddpm_num_inference_steps)

    def _preview(self) -> Image.Image | None:
        began, samples, self.held_out_loss = time.perf_counter(), None, None
        with self.extras.attempt("draw a preview"):
            samples = self._samples()
            evaluations = self.settings.eval_batch_size * (self.settings.ddpm_num_inference_steps or PREVIEW_STEPS)
            self.seconds_per_evaluation = (time.perf_counter() - began) / evaluations
            self.journal.show(self.at.step, samples)
        if len(self.corpus.held_out_members):
            with self.extras.attempt("measure the held-out loss"):
                self.held_out_loss = self._measure_held_out()
                self.journal.record(self.at.step, {"held_out_loss": self.held_out_loss})
        wait = max(FIRST_PREVIEW_SECONDS, (time.perf_counter() - began) / PREVIEW_SHARE, self.at.seconds / 50)
        self.preview_due = self.at.seconds + wait
        return samples

    def _measure_held_out(self) -> float:
        """L_simple of the averaged weights, whatever they predict, always at the same timesteps and noise."""
        pictures, members, diffusion = (self.corpus.held_out, self.corpus.held_out_members, self.pipeline.diffusion)
        device, generator = self.learner.device, addressed_generator(Purpose.HELD_OUT, 0)
        network = self.pipeline.denoiser(1, class_labels=Row(0) if self.pipeline.class_names else None).network
        timesteps = ((torch.randperm(len(members), generator=generator) + 0.5) * len(diffusion) / len(members)).long()
        errors, size = [], self.settings.eval_batch_size
        for start in range(0, len(members), size):
            indices, t = members[start : start + size], timesteps[start : start + size]
            x0 = pictures.batch(indices).to(device)
            noise = torch.randn(x0.shape, generator=generator).to(device)
            output = network(
                diffusion.q_sample(x0, t, noise), t, self.learner.rows(torch.from_numpy(pictures.labels[indices]))
            )
            errors.append(output_error(diffusion, output, x0, noise, t).cpu() * error_ratio(diffusion, t, "epsilon"))
        return float(torch.cat(errors).mean())

    def _update_note(self, held_out_loss: float | None, finished: bool = False) -> None:
        progress = {
            "steps": self.at.step,
            "seconds": round(self.at.seconds, 1),
            "held_out_loss": held_out_loss,
            "finished": finished,
        }
        write_note(self.pipeline.unet, "training", read_note(self.pipeline.unet, "training") | progress)

    def _export(self, samples: Image.Image | None, finished: bool = False) -> None:
        def save(staging: Path) -> None:
            host_copy(self.pipeline).save_pretrained(staging)
            if samples:
                with self.extras.attempt("save the samples"):
                    samples.save(staging / SAMPLES)

        self._update_note(self.held_out_loss, finished)
        self.writer.export(save)
