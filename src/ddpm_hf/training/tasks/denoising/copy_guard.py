"""Keeping a run from handing over its training pictures."""

import json
import math
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ....errors import RunError, first_line, flag
from ....evaluation.guard import LEAST_SAMPLES, MOST_SAMPLES, describe_copying
from ....models.notes import read_note
from ....models.verdict import record_verdict, verdict_of
from ....pipeline.pipeline import DDPMPipeline
from ...callbacks.base import TrainCallback
from ...callbacks.progress import announce
from ...callbacks.writer import host_copy
from ...facts import update_facts
from ...state import TrainState
from ...trainer import Trainer, tensors_under
from .guides import guide_tensors, restored_guide

if TYPE_CHECKING:
    from .task import DenoisingTask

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


class CopyGuard(TrainCallback):
    """Measures copying as the run goes, and keeps the last state that did not copy for the export."""

    def __init__(self, task: "DenoisingTask", trainer: Trainer) -> None:
        self.task = task
        self.trainer = trainer
        self.kept: DDPMPipeline | None = None
        self.kept_facts: dict[str, Any] = {}
        self.streak = 0
        self.counted_step = 0  # of the last check on the schedule

    def check(self, state: TrainState) -> dict[str, Any]:
        """The verdict on this step's model, which is measured if it has none."""
        pipeline = self.task.pipeline
        if (verdict := verdict_of(pipeline.unet, pipeline.guide)) and verdict["step"] == state.step:
            return verdict
        count = min(MOST_SAMPLES, max(LEAST_SAMPLES, state.images_seen // PICTURES_PER_SAMPLE))
        try:
            copying = self.task.copy_check.measure(pipeline, count)
        except Exception as error:  # the trainer saves the run before this reaches the caller
            raise RunError(f"cannot check step {state.step} for copies: {first_line(error)}") from error
        announce(state, describe_copying(copying))
        record_verdict(
            pipeline.unet, pipeline.guide, asdict(copying) | {"step": state.step, "checked": [self.task.source.digest]}
        )
        return verdict_of(pipeline.unet, pipeline.guide)

    def exported(self) -> DDPMPipeline:
        verdict = verdict_of(self.task.pipeline.unet, self.task.pipeline.guide)
        is_copying = verdict["is_copying"] if verdict else self.streak > 0
        if self.kept is None or not is_copying or self.task.settings.allow_copies:
            return self.task.pipeline
        facts = read_note(self.task.pipeline.unet, "training")
        update_facts(self.kept, **facts | self.kept_facts | {"run_steps": facts["steps"], "held_out_loss": None})
        return self.kept

    def on_train_begin(self, state: TrainState) -> None:
        self.on_step_end(state)  # a signal may have cut this step's check off

    def on_step_end(self, state: TrainState) -> None:
        is_due = is_check_step(state.step) and self.task.epochs(state.images_seen) >= FIRST_EPOCH
        if not is_due or state.interrupted or self.counted_step == state.step:
            return
        verdict = self.check(state)
        self.trainer.log({"copies": verdict["share"]})
        self.counted_step = state.step
        self.streak = self.streak + 1 if verdict["is_copying"] else 0
        if self.task.settings.allow_copies:
            return
        if not self.streak:
            self.kept = host_copy(self.task.pipeline)
            self.kept_facts = {"steps": state.step, "seconds": round(state.seconds, 1), "copies": verdict}
        elif self._gives_up:
            announce(state, "stopping, since more training would only copy more")
            state.should_stop = True

    def on_stop(self, state: TrainState) -> None:
        if state.interrupted:
            return
        if self._gives_up:  # so that the same command finds the run finished
            state.settings = replace(state.settings, max_train_steps=state.step)
        if not self.check(state)["is_copying"]:
            announce(state, "exporting the last state, which does not copy")
        elif self.task.settings.allow_copies:
            announce(state, "exporting the last state, which copies, as you allowed")
        elif self.kept is not None:
            announce(
                state,
                f"exporting step {self.kept_facts['steps']:,}, the last state that did not copy. More pictures would "
                f"let the model train for longer; {flag('allow_copies', True)} exports the last state",
            )
        else:
            announce(state, "every state that was checked copies, so this model will not be pushed; use more pictures")

    def state_dict(self) -> dict[str, Tensor]:
        if not self.counted_step:
            return {}
        record = json.dumps([self.counted_step, self.streak, self.kept_facts])
        tensors = {"record": torch.tensor(list(record.encode()), dtype=torch.uint8)}
        if self.kept:
            tensors |= {f"kept/{name}": value for name, value in self.kept.unet.state_dict().items()}
            tensors |= {f"guide/{name}": value for name, value in guide_tensors(self.kept.guide).items()}
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.counted_step, self.streak, self.kept_facts = json.loads(bytes(tensors.pop("record").tolist()))
        if tensors:
            self.kept = host_copy(self.task.pipeline)
            self.kept.unet.load_state_dict(tensors_under("kept/", tensors))
            self.kept.guide = restored_guide(self.kept, tensors_under("guide/", tensors))

    @property
    def _gives_up(self) -> bool:
        settings = self.task.settings
        return self.streak >= PATIENCE and settings.has_default_length and not settings.allow_copies
