"""Keeping a run from handing over its training pictures."""

import json
import math
from dataclasses import asdict, replace

import torch
from torch import Tensor

from ..config.training import TrainConfig
from ..data.training_set import TrainingSet
from ..errors import RunError, first_line, flag
from ..evaluation.guard import LEAST_SAMPLES, MOST_SAMPLES, CopyCheck, describe_verdict
from ..models.info import PictureSet, Verdict, update_info, update_training
from ..models.verdict import record_verdict, verdict_of
from ..pipeline.pipeline import DDPMPipeline
from .callbacks import TrainState, announce, tensors_under
from .checkpoints import host_copy
from .guides import guide_tensors, restored_guide

# Checks fall on fixed steps, so that a run keeps the same state however it is resumed or extended. They start once
# each picture has been seen this often; the last step is checked in any case.
FIRST_EPOCH = 20
LEAST_GAP = 100
GAP_SHARE = 0.25
# A check draws one sample for so many pictures seen, which keeps it to a few percent of the run.
PICTURES_PER_SAMPLE = 512
# A run whose length was not given ends after this many checks in a row that find copies.
PATIENCE = 2


def is_check_step(step: int) -> bool:
    at = LEAST_GAP
    while at < step:
        at += LEAST_GAP * math.ceil(GAP_SHARE * at / LEAST_GAP)
    return at == step


class CopyGuard:
    """Checks for copies as the run goes, and keeps the last state that passed for the export."""

    key = "callbacks/CopyGuard.0/"  # of its state in a checkpoint

    def __init__(self, pipeline: DDPMPipeline, config: TrainConfig, data: TrainingSet, is_resumed: bool) -> None:
        self.pipeline = pipeline
        self.config = config
        self.copy_check = CopyCheck(data)
        self.first_images = FIRST_EPOCH * len(data.indices)
        pictures = data.pictures
        self.source = PictureSet(
            count=len(pictures),
            digest=pictures.unordered_digest,
            shape=list(pictures.shape),
            center_crop=config.center_crop,
            deep=config.preserve_input_precision,
        )
        self.kept: DDPMPipeline | None = None
        self.kept_at: dict = {}  # its `steps`, `seconds` and `copies`
        self.streak = 0
        self.counted_step = 0  # of the last check on the schedule

        sources = pipeline.info.history.sources
        others = [source for source in sources if source.digest != self.source.digest]
        is_from_an_earlier_release = is_resumed and others == sources  # so its one source is this, without a digest
        update_training(pipeline.unet, sources=[*([] if is_from_an_earlier_release else others), self.source])

    def kept_by(self, steps: float) -> int:
        """Return how many states a run of so many steps may keep."""
        first_check = max(LEAST_GAP, self.first_images / self.config.pictures_per_step)
        return int(steps >= first_check and not self.config.allow_copies)

    def check(self, state: TrainState) -> Verdict:
        """Return the verdict on this step's model, measuring it if it has none."""
        verdict = verdict_of(self.pipeline)
        if verdict and verdict.step == state.step and self.source.digest in verdict.checked:
            return verdict
        count = min(MOST_SAMPLES, max(LEAST_SAMPLES, state.images_seen // PICTURES_PER_SAMPLE))
        try:
            verdict = self.copy_check.measure(self.pipeline, count)
        except Exception as error:  # the trainer saves the run before this reaches the caller
            raise RunError(f"cannot check step {state.step} for copies: {first_line(error)}") from error
        announce(state, describe_verdict(verdict))
        return record_verdict(self.pipeline, replace(verdict, step=state.step, checked=[self.source.digest]))

    def after_step(self, state: TrainState) -> dict[str, float]:
        """Make the check that is due, if any, and return its line for the log."""
        is_due = is_check_step(state.step) and state.images_seen >= self.first_images
        if not is_due or state.interrupted or self.counted_step == state.step:
            return {}
        verdict = self.check(state)
        self.counted_step = state.step
        self.streak = self.streak + 1 if verdict.is_copying else 0
        if not verdict.is_copying and not self.config.allow_copies:
            self.kept = host_copy(self.pipeline)
            self.kept_at = {"steps": state.step, "seconds": round(state.seconds, 1), "copies": asdict(verdict)}
        if self._gives_up:
            announce(state, "stopping, since more training would only copy more")
            state.should_stop = True
        return {"copies": verdict.share}

    def finish(self, state: TrainState) -> None:
        """Check the last step, and say which state is exported."""
        if self._gives_up:  # so that the same command finds the run finished
            state.settings = replace(state.settings, max_train_steps=state.step)
        if not self.check(state).is_copying:
            announce(state, "exporting the last state, which does not copy")
        elif self.config.allow_copies:
            announce(state, "exporting the last state, which copies, as you allowed")
        elif self.kept is not None:
            announce(
                state,
                f"exporting step {self.kept_at['steps']:,}, the last state that did not copy. More pictures would "
                f"let the model train for longer; {flag('allow_copies', True)} exports the last state",
            )
        else:
            announce(state, "every state that was checked copies, so this model will not be pushed; use more pictures")

    def exported(self) -> DDPMPipeline:
        """Return the newest model, or the kept one if the newest check found copies."""
        verdict = verdict_of(self.pipeline)
        is_copying = verdict.is_copying if verdict else self.streak > 0
        if self.kept is None or not is_copying or self.config.allow_copies:
            return self.pipeline
        history = self.pipeline.info.history
        passed = Verdict(**self.kept_at["copies"] | {"checked": [self.source.digest]})
        then = {"steps": self.kept_at["steps"], "seconds": self.kept_at["seconds"], "copies": passed}
        update_info(self.kept.unet, training=replace(history, **then, run_steps=history.steps, held_out_loss=None))
        return self.kept

    def state_dict(self) -> dict[str, Tensor]:
        if not self.counted_step:
            return {}
        record = json.dumps([self.counted_step, self.streak, self.kept_at])
        tensors = {"record": torch.tensor(list(record.encode()), dtype=torch.uint8)}
        if self.kept:
            tensors |= {f"kept/{name}": value for name, value in self.kept.unet.state_dict().items()}
            tensors |= {f"guide/{name}": value for name, value in guide_tensors(self.kept.guide).items()}
            if self.kept.clusters:
                tensors["offsets"] = self.kept.clusters.offsets.detach()
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.counted_step, self.streak, self.kept_at = json.loads(bytes(tensors.pop("record").tolist()))
        if tensors:
            self.kept = host_copy(self.pipeline)
            self.kept.unet.load_state_dict(tensors_under("kept/", tensors))
            self.kept.guide = restored_guide(self.kept, tensors_under("guide/", tensors))
            if self.kept.clusters:
                self.kept.clusters.offsets.data = tensors["offsets"].clone()

    @property
    def _gives_up(self) -> bool:
        return self.streak >= PATIENCE and self.config.has_default_length and not self.config.allow_copies
