"""Algorithm 1 of the paper, as a task."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ....data.stream import PictureStream
from ....data.training_set import TrainingSet
from ....errors import InputError
from ....evaluation.copies import MAX_SIDE, CopyDetector, Copying
from ....hub.grids import PREVIEW_STEPS, SampleGrid, copying_of
from ....images import to_unit
from ....models import augmentation
from ....models.classes import ClassIndex, spare_row
from ....models.conditioning import Conditioning
from ....models.pairing import resized
from ....objectives import Objective, stable_target
from ....pipeline.pipeline import DDPMPipeline
from ....pipeline.series import Series
from ....runtime.devices import send
from ....runtime.options import SamplingOptions
from ....runtime.seeds import Purpose, addressed_generator
from ....samplers import tuning
from ....scheduler import DDPMScheduler
from ...callbacks.base import TrainCallback
from ...trainer import Trainer
from ..base import Batch, NetworkCall, Task
from . import pairs
from .copy_guard import CopyGuard
from .resuming import describe_data
from .settings import DenoisingSettings
from .validation import held_out_loss

logger = logging.getLogger(__name__)

# `stable_target`'s peers: how many, within how many values on a CPU and elsewhere, and for how many steps.
MAX_PEERS = 1024
CPU_PEER_VALUES = 2**22
DEVICE_PEER_VALUES = 2**24
PEER_STEPS = 32
TUNING_SHARE = 0.05  # of the run's time
COPY_CHECK_STEPS = 10
HELD_OUT_PROBES = 64
# Latents are compared coarsely, since a copy's fine texture differs more there than in pixels.
LATENT_SIDE = 8


@dataclass(frozen=True)
class NetworkInTraining:
    """What a caller's own loss gets: `network(x_t, t, conditioning)`, and the model's `scheduler`."""

    call: NetworkCall
    scheduler: DDPMScheduler

    def __call__(self, x: Tensor, t: Tensor | int, conditioning: Conditioning) -> Tensor:
        """x: (B, C, H, W); t: one timestep, or (B,). The output is in float32."""
        return self.call(x, send(torch.as_tensor(t), x.device).expand(len(x)), conditioning)


Loss = Callable[[NetworkInTraining, Tensor, Conditioning], Tensor]


class Examples(NamedTuple):
    x0: Tensor
    t: Tensor
    noise: Tensor
    conditioning: Conditioning


class Peers(NamedTuple):
    x0: Tensor
    labels: Tensor | None


class DenoisingTask(Task):
    settings: DenoisingSettings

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
        self.stream = PictureStream(data, settings.seed, settings.random_flip, device)
        self.objective = Objective(pipeline.diffusion, settings.loss)
        self.no_class = spare_row(pipeline.unet)
        self.pairing = pipeline.pairing
        self._device_objective: Objective | None = None
        self._peers: tuple[int, Peers] | None = None
        self._seconds_per_evaluation = math.inf
        self._grid: SampleGrid | None = None
        self._guard: CopyGuard | None = None
        if settings.augment:
            self.network.learn_augmentation()

    def batch(self, step: int, images_seen: int, slot: int) -> Batch:
        settings = self.settings
        size = settings.train_batch_size
        generator = addressed_generator(Purpose.TIMESTEPS, settings.seed, step)
        timesteps = self.objective.timesteps(settings.pictures_per_step, generator).view(size, settings.passes)
        hides_label = torch.rand(size, settings.passes, generator=generator) < settings.label_dropout
        hides_image = torch.rand(size, settings.passes, generator=generator) < settings.label_dropout
        x0, labels, image = self.stream.batch(images_seen + slot * size, size)
        conditioning = Conditioning(self.embedding_rows(labels.masked_fill(hides_label[:, slot], -1)))
        if settings.augment:
            parameters = self._augmentation(step, images_seen, slot)
            x0 = augmentation.augment(x0, parameters)
            image = None if image is None else augmentation.augment(image, parameters)
            conditioning = conditioning._replace(augmentation=send(parameters, self.device))
        if self.pairing:
            image = resized(self.pairing.derive(x0) if image is None else image, x0.shape[2:])
            is_hidden = send(hides_image[:, slot], self.device).view(-1, 1, 1, 1)
            conditioning = conditioning._replace(image=image.masked_fill(is_hidden, 0))
        examples = Examples(x0, timesteps[:, slot].contiguous(), torch.randn_like(x0), conditioning)
        return Batch(examples, self._current_peers(step))

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        x0, t, noise, conditioning = batch.rows
        if self.own_loss:
            return _checked(self.own_loss(NetworkInTraining(network, self.pipeline.scheduler), x0, conditioning))
        objective = self._objective_for(t)
        x_t = objective.diffusion.q_sample(x0, t, noise)
        output = network(x_t, send(t, self.device), conditioning)
        if peers := batch.shared:
            eligible = self._eligible(conditioning, peers)
            x0, noise = stable_target(objective.diffusion, x0, x_t, noise, t, peers.x0, eligible)
        return objective(output, x0, x_t, noise, t).mean()

    @property
    def phase(self) -> float:
        return self.network.dropout

    def epochs(self, images_seen: int) -> float:
        return images_seen / len(self.data.indices)

    def embedding_rows(self, labels: Tensor) -> Tensor | None:
        """On the device, for the data's labels, in which -1 means none."""
        if self.no_class is None:
            return None
        return send(labels.masked_fill(labels < 0, self.no_class), self.device)

    def identity(self) -> dict[str, Any]:
        return describe_data(self.data, self.settings.class_conditional)

    def input_files(self) -> Iterable[str | Path | None]:
        conditions = self.data.source.conditions
        return [*self.data.source.files(), *(conditions.files() if conditions else ()), *self.other_inputs]

    def callbacks(self, trainer: Trainer) -> list[TrainCallback]:
        self._guard = CopyGuard(self, trainer)
        return [self._guard]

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
        if self.pairing or copying_of(pipeline).get("is_copying"):
            return None
        if preview is None or grid is None or pipeline is not self.pipeline:
            grid = SampleGrid(pipeline, self.settings.eval_batch_size, self.settings.ddpm_num_inference_steps)
        return grid.image_without(self.detector.is_copy)

    @cached_property
    def detector(self) -> CopyDetector:
        data = self.data
        held_out = data.held_out_samples(data.held_out_indices[:HELD_OUT_PROBES])
        side = LATENT_SIDE if data.latents else MAX_SIDE
        return CopyDetector(data.samples, data.indices, held_out, self.settings.random_flip, side)

    def measure_copying(self, count: int) -> Copying:
        """Each class gets as many samples, since a small one is learnt by heart first."""
        labels = [ClassIndex(row) for row in range(len(self.pipeline.class_names))]
        options = SamplingOptions(num_inference_steps=min(COPY_CHECK_STEPS, len(self.pipeline.diffusion)))
        conditions = pairs.novel_conditions(self.pairing, self.data, count) if self.pairing else None
        return self.detector.measure(Series(self.pipeline, options, labels, conditions).samples(range(count)))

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

    def _augmentation(self, step: int, images_seen: int, slot: int) -> Tensor:
        """The parameters for a pass. Dropout rises with them."""
        epochs = self.epochs(images_seen)
        if self.settings.has_default_dropout:
            self.network.set_dropout(max(self.pipeline.unet.config.dropout, augmentation.dropout_after(epochs)))
        generator = addressed_generator(Purpose.AUGMENTATION, self.settings.seed, step, slot)
        return augmentation.draw_parameters(
            self.settings.train_batch_size, augmentation.chance_after(epochs), generator
        )

    def _objective_for(self, t: Tensor) -> Objective:
        """The tables lie where the timesteps do: on the host, except in a CUDA graph."""
        if t.is_cpu:
            return self.objective
        if self._device_objective is None:
            self._device_objective = replace(self.objective, diffusion=self.objective.diffusion.to(t.device))
        return self._device_objective

    def _current_peers(self, step: int) -> Peers | None:
        # A learned variance must see the true spread of x_0, and a paired picture has no peers that fit its condition.
        if (
            self.settings.loss != "balanced"
            or self.objective.diffusion.learns_variance
            or self.own_loss
            or self.pairing
        ):
            return None
        number = step // PEER_STEPS
        if self._peers is None or self._peers[0] != number:
            values = CPU_PEER_VALUES if self.device.type == "cpu" else DEVICE_PEER_VALUES
            count = max(1, min(MAX_PEERS, values // math.prod(self.pipeline.sample_shape)))
            x0, labels, _ = self.stream.peers(number, count)
            self._peers = number, Peers(x0, self.embedding_rows(labels))
        return self._peers[1]

    def _eligible(self, conditioning: Conditioning, peers: Peers) -> Tensor:
        """(B or 1, peers): those that could have been drawn in each picture's place, given what the network is told."""
        eligible = torch.ones(1, len(peers.x0), dtype=torch.bool, device=self.device)
        if conditioning.labels is not None and peers.labels is not None:
            labels = conditioning.labels[:, None]
            eligible = labels.eq(peers.labels) | labels.eq(self.no_class or 0)
        if conditioning.augmentation is not None:  # peers are not augmented
            eligible = eligible & ~conditioning.augmentation.any(1, keepdim=True)
        return eligible


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise InputError("loss must return a tensor that depends on the network's output")
    return loss.mean()
