"""Algorithm 1 of the paper, as a task."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ....data.training_set import TrainingSet
from ....errors import InputError
from ....evaluation.guard import CopyCheck
from ....hub.grids import PREVIEW_STEPS, SampleGrid
from ....images import to_unit
from ....models import augmentation
from ....models.conditioning import Conditioning
from ....models.notes import read_note
from ....models.verdict import PictureSet, record_sources, sources_of, uncleared_sources, verdict_of
from ....objectives import Objective, stable_target
from ....pipeline.pipeline import DDPMPipeline
from ....runtime.devices import send
from ....samplers import tuning
from ....scheduler import DDPMScheduler
from ...callbacks.base import TrainCallback
from ...state import TrainState
from ...trainer import Trainer
from ..base import Batch, NetworkCall, Task
from . import pairs
from .batches import Batches
from .copy_guard import CopyGuard
from .guides import GuideKeeper
from .resuming import describe_data
from .settings import DenoisingSettings
from .validation import held_out_loss

logger = logging.getLogger(__name__)

TUNING_SHARE = 0.05  # of the run's time


@dataclass(frozen=True)
class NetworkInTraining:
    """What a caller's own loss gets: `network(x_t, t, conditioning)`, and the model's `scheduler`."""

    call: NetworkCall
    scheduler: DDPMScheduler

    def __call__(self, x: Tensor, t: Tensor | int, conditioning: Conditioning) -> Tensor:
        """x: (B, C, H, W); t: one timestep, or (B,). The output is in float32."""
        return self.call(x, send(torch.as_tensor(t), x.device).expand(len(x)), conditioning)


Loss = Callable[[NetworkInTraining, Tensor, Conditioning], Tensor]


class DenoisingTask(Task):
    settings: DenoisingSettings
    source: PictureSet

    def __init__(
        self,
        pipeline: DDPMPipeline,
        settings: DenoisingSettings,
        device: torch.device,
        data: TrainingSet,
        own_loss: Loss | None,
        other_inputs: list[str | Path | None],
    ) -> None:
        super().__init__(pipeline, settings, device)
        self.data = data
        self.own_loss = own_loss
        self.other_inputs = other_inputs
        self.can_be_recorded = own_loss is None
        self.epoch_size = len(data.indices)
        self.pairing = pipeline.pairing
        self.objective = Objective(pipeline.diffusion, settings.loss)
        self.batches = Batches(data, pipeline, self.objective, settings, device)
        self._device_objective: Objective | None = None
        self._seconds_per_evaluation = math.inf
        self._grid: SampleGrid | None = None
        self._guard: CopyGuard | None = None
        self.copy_check = CopyCheck(data)
        pictures = data.pictures
        self.source = PictureSet(
            len(pictures),
            pictures.unordered_digest,
            list(pictures.shape),
            settings.center_crop,
            settings.preserve_input_precision,
        )
        # A resumed run of release 0.2.0 lists none.
        inherited = sources_of(pipeline.unet) if "sources" in read_note(pipeline.unet, "training") else []
        others = [source for source in inherited if source.digest != self.source.digest]
        record_sources(pipeline.unet, [*others, self.source])
        if settings.augment:
            self.network.learn_augmentation()
        if settings.autoguidance:
            self.further_networks = 1, 1
        else:
            pipeline.guide = None

    def batch(self, step: int, images_seen: int, slot: int) -> Batch:
        epochs = self.epochs(images_seen)
        if self.settings.augment and self.settings.has_default_dropout:
            self.network.set_dropout(max(self.pipeline.unet.config.dropout, augmentation.dropout_after(epochs)))
        return Batch(self.batches.examples(step, images_seen, slot, epochs), self.batches.peers(step))

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        x0, t, noise, conditioning = batch.rows
        if self.own_loss:
            return _checked(self.own_loss(NetworkInTraining(network, self.pipeline.scheduler), x0, conditioning))
        objective = self._objective_for(t)
        x_t = objective.diffusion.q_sample(x0, t, noise)
        output = network(x_t, send(t, self.device), conditioning)
        if peers := batch.shared:
            x0, noise = stable_target(objective.diffusion, x0, x_t, noise, t, peers.x0, peers.eligible(conditioning))
        return objective(output, x0, x_t, noise, t).mean()

    @property
    def phase(self) -> float:
        return self.network.dropout

    def epochs(self, images_seen: int) -> float:
        return images_seen / len(self.data.indices)

    def identity(self) -> dict[str, Any]:
        return describe_data(self.data, self.settings.class_conditional)

    def input_files(self) -> Iterable[str | Path | None]:
        conditions = self.data.source.conditions
        return [*self.data.source.files(), *(conditions.files() if conditions else ()), *self.other_inputs]

    def callbacks(self, trainer: Trainer) -> list[TrainCallback]:
        self._guard = CopyGuard(self, trainer)
        return [GuideKeeper(self.pipeline), self._guard] if self.settings.autoguidance else [self._guard]

    def check(self, state: TrainState) -> None:
        if self._guard:
            self._guard.check(state)

    def exported(self) -> DDPMPipeline:
        return self._guard.exported() if self._guard else self.pipeline

    def validate(self, pipeline: DDPMPipeline) -> dict[str, float]:
        return {"held_out_loss": held_out_loss(self, pipeline)} if len(self.data.held_out_indices) else {}

    def preview(self) -> Image.Image:
        count = self.settings.eval_batch_size
        steps = self.settings.ddpm_num_inference_steps or PREVIEW_STEPS
        began = time.perf_counter()
        if self.pairing:
            image = pairs.preview(self.pipeline, self.pairing, self.data, count, steps)
        else:
            self._grid = SampleGrid(self.pipeline, count, steps)
        self._seconds_per_evaluation = (time.perf_counter() - began) / (count * steps)
        return self._grid.image() if self._grid else image

    def card_grid(self, preview: Image.Image | None) -> Image.Image | None:
        pipeline, grid = self.exported(), self._grid
        if self.pairing or uncleared_sources(pipeline.unet, verdict_of(pipeline.unet, pipeline.guide)):
            return None
        if preview is None or grid is None or pipeline is not self.pipeline:
            grid = SampleGrid(pipeline, self.settings.eval_batch_size, self.settings.ddpm_num_inference_steps)
        return grid.image_without(self.copy_check)

    def refine(self, seconds: float) -> bool:
        """Fit the fast sampler, if that was asked for or is cheap."""
        cost = tuning.evaluations_to_tune(tuning.USUAL_COUNTS, tuning.USUAL_PICTURES) * self._seconds_per_evaluation
        if not (self.settings.tune or (self.settings.tune is None and cost < TUNING_SHARE * seconds)):
            return False
        logger.info("Fitting the fast sampler, in about %.0f s", cost)
        indices = self.data.indices[: tuning.USUAL_PICTURES]
        conditions = to_unit(self.data.conditions_of(self.pairing, indices)) if self.pairing else None
        self.exported().tune(condition_image=conditions)
        return True

    def _objective_for(self, t: Tensor) -> Objective:
        """The tables lie where the timesteps do: on the host, except in a CUDA graph."""
        if t.is_cpu:
            return self.objective
        if self._device_objective is None:
            self._device_objective = replace(self.objective, diffusion=self.objective.diffusion.to(t.device))
        return self._device_objective


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise InputError("loss must return a tensor that depends on the network's output")
    return loss.mean()
