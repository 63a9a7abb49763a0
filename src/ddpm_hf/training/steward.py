"""All that the first process does beside training: logs, previews, checkpoints and the export."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError

from ..errors import RunError, first_line
from ..hub.export import PREVIEW_STEPS, export, sample_grid
from ..hub.upload import push
from ..notes import read_note, write_note
from ..objectives import error_ratio, output_error
from ..pipeline import DDPMPipeline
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
        record: dict[str, Any],
        repo_id: str | None,
    ) -> None:
        self.learner, self.pipeline, self.corpus, self.at, self.record = learner, pipeline, corpus, at, record
        self.config = config = learner.config
        self.folder, self.repo_id = Path(config.output_dir), repo_id
        self.journal = Journal(learner.accelerator, self.folder, at.step, record["settings"])
        limit = config.checkpoints_total_limit or (None if config.checkpointing_steps else TIMED_CHECKPOINTS_KEPT)
        self.writer = CheckpointWriter(self.folder, limit)
        self.saved_step = at.step if (self.folder / f"checkpoint-{at.step}").exists() else -1
        self.checkpoint_due, self.preview_due = (at.seconds + CHECKPOINT_SECONDS, at.seconds + FIRST_PREVIEW_SECONDS)
        self.held_out_loss: float | None = None
        self.seconds_per_evaluation = math.inf
        pipeline.set_progress_bar_config(disable=True)

    def after_step(self) -> None:
        config, at = self.config, self.at
        self.writer.wait(block=False)
        due = (
            at.step % config.checkpointing_steps == 0
            if config.checkpointing_steps
            else at.seconds >= self.checkpoint_due
        )
        exports = self._ends_epochs(config.save_model_epochs)
        previews = (
            self._ends_epochs(config.save_images_epochs)
            if config.save_images_epochs
            else at.seconds >= self.preview_due
        )
        # While steps are failing, a new checkpoint would only push out a better one.
        if not (due or exports or previews) or self.learner.updater.bad_streak > 0:
            return
        if due:
            self.checkpoint()
        samples = self._preview() if previews or exports else None
        if exports and samples:
            self._export(samples)
            try:
                self.publish()
            except RunError as error:
                logger.warning("%s. Training goes on.", error)

    def checkpoint(self) -> None:
        if self.saved_step != self.at.step:
            self._update_note(held_out_loss=None)
            self.writer.save(self.pipeline, self.learner.updater.tensors(), vars(self.at) | self.record)
            self.saved_step, self.checkpoint_due = self.at.step, self.at.seconds + CHECKPOINT_SECONDS

    def finish(self) -> None:
        samples = self._preview()
        cost = evaluations_to_tune(USUAL_COUNTS, USUAL_PICTURES) * self.seconds_per_evaluation
        self._export(samples)  # before tuning too, which takes minutes and may be interrupted
        if self.config.tune or (self.config.tune is None and cost < TUNING_SHARE * self.at.seconds):
            logger.info("Fitting the fast sampler, in about %.0f s", cost)
            self.pipeline.tune()
            self._export(self._samples())

    def publish(self) -> None:
        if self.repo_id:
            push(self.folder, self.repo_id, self.config.hub_private_repo, self.config.hub_token)

    def close(self) -> None:
        self.journal.close()
        self.writer.wait()

    def _ends_epochs(self, epochs: int | None) -> bool:
        span = (epochs or math.inf) * len(self.corpus.members)
        return self.at.seen // span > (self.at.seen - self.learner.pictures_per_step) // span

    def _samples(self) -> Image.Image:
        return sample_grid(self.pipeline, self.config.eval_batch_size, self.config.ddpm_num_inference_steps)

    def _preview(self) -> Image.Image:
        began = time.perf_counter()
        samples = self._samples()
        evaluations = self.config.eval_batch_size * (self.config.ddpm_num_inference_steps or PREVIEW_STEPS)
        self.seconds_per_evaluation = (time.perf_counter() - began) / evaluations
        self.journal.show(self.at.step, samples)
        if len(self.corpus.held_out_members):
            self.held_out_loss = self._measure_held_out()
            self.journal.record(self.at.step, {"held_out_loss": self.held_out_loss})
        wait = max(FIRST_PREVIEW_SECONDS, (time.perf_counter() - began) / PREVIEW_SHARE, self.at.seconds / 50)
        self.preview_due = self.at.seconds + wait
        return samples

    def _measure_held_out(self) -> float:
        """L_simple of the averaged weights, whatever they predict, always at the same timesteps and noise."""
        pictures, members, diffusion = (self.corpus.held_out, self.corpus.held_out_members, self.pipeline.diffusion)
        device, generator = self.learner.device, addressed_generator(Purpose.HELD_OUT, 0)
        network = self.pipeline.denoiser(1, class_labels=0 if self.pipeline.class_names else None).network
        timesteps = ((torch.randperm(len(members), generator=generator) + 0.5) * len(diffusion) / len(members)).long()
        errors, size = [], self.config.eval_batch_size
        for start in range(0, len(members), size):
            indices, t = members[start : start + size], timesteps[start : start + size]
            x0 = pictures.batch(indices).to(device)
            noise = torch.randn(x0.shape, generator=generator).to(device)
            output = network(
                diffusion.q_sample(x0, t, noise), t, self.learner.rows(torch.from_numpy(pictures.labels[indices]))
            )
            errors.append(output_error(diffusion, output, x0, noise, t).cpu() * error_ratio(diffusion, t, "epsilon"))
        return float(torch.cat(errors).mean())

    def _update_note(self, held_out_loss: float | None) -> None:
        progress = {"steps": self.at.step, "seconds": round(self.at.seconds, 1), "held_out_loss": held_out_loss}
        write_note(self.pipeline.unet, "training", read_note(self.pipeline.unet, "training") | progress)

    def _export(self, samples: Image.Image) -> None:
        self._update_note(self.held_out_loss)
        try:
            export(host_copy(self.pipeline), self.folder, samples, self.repo_id or self.config.hub_model_id)
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"cannot write the model to {self.folder}: {first_line(error)}. Once there is room, "
                "`--resume_from_checkpoint latest` writes it"
            ) from error
