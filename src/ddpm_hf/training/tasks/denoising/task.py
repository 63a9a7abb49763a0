"""Algorithm 1 of the paper, as a task."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ....data.stream import PictureStream
from ....data.training_set import TrainingSet
from ....errors import InputError
from ....hub.grids import PREVIEW_STEPS, sample_grid
from ....models.classes import spare_row
from ....models.conditioning import Conditioning
from ....objectives import Objective, stable_target
from ....pipeline.pipeline import DDPMPipeline
from ....runtime.devices import send
from ....runtime.seeds import Purpose, addressed_generator
from ....samplers import tuning
from ....scheduler import DDPMScheduler
from ..base import Batch, NetworkCall, Task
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
        self.stream = PictureStream(data.pictures, data.indices, settings.seed, settings.random_flip, device)
        self.objective = Objective(pipeline.diffusion, settings.loss)
        self.no_class = spare_row(pipeline.unet)
        self._device_objective: Objective | None = None
        self._peers: tuple[int, Peers] | None = None
        self._seconds_per_evaluation = math.inf

    def batch(self, step: int, images_seen: int, slot: int) -> Batch:
        settings = self.settings
        size = settings.train_batch_size
        generator = addressed_generator(Purpose.TIMESTEPS, settings.seed, step)
        timesteps = self.objective.timesteps(settings.pictures_per_step, generator).view(size, settings.passes)
        is_dropped = torch.rand(size, settings.passes, generator=generator) < settings.label_dropout
        x0, labels = self.stream.batch(images_seen + slot * size, size)
        conditioning = Conditioning(self.embedding_rows(labels.masked_fill(is_dropped[:, slot], -1)))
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

    def embedding_rows(self, labels: Tensor) -> Tensor | None:
        """On the device, for the data's labels, in which -1 means none."""
        if self.no_class is None:
            return None
        return send(labels.masked_fill(labels < 0, self.no_class), self.device)

    def identity(self) -> dict[str, Any]:
        return describe_data(self.data, self.settings.class_conditional)

    def input_files(self) -> Iterable[str | Path | None]:
        return [*self.data.source.files(), *self.other_inputs]

    def validate(self, pipeline: DDPMPipeline) -> dict[str, float]:
        return {"held_out_loss": held_out_loss(self, pipeline)} if len(self.data.held_out_indices) else {}

    def preview(self) -> Image.Image:
        count = self.settings.eval_batch_size
        steps = self.settings.ddpm_num_inference_steps or PREVIEW_STEPS
        began = time.perf_counter()
        samples = sample_grid(self.pipeline, count, steps)
        self._seconds_per_evaluation = (time.perf_counter() - began) / (count * steps)
        return samples

    def refine(self, seconds: float) -> bool:
        """Fit the fast sampler, if that was asked for or is cheap."""
        cost = tuning.evaluations_to_tune(tuning.USUAL_COUNTS, tuning.USUAL_PICTURES) * self._seconds_per_evaluation
        if not (self.settings.tune or (self.settings.tune is None and cost < TUNING_SHARE * seconds)):
            return False
        logger.info("Fitting the fast sampler, in about %.0f s", cost)
        self.exported().tune()
        return True

    def _objective_for(self, t: Tensor) -> Objective:
        """The tables lie where the timesteps do: on the host, except in a CUDA graph."""
        if t.is_cpu:
            return self.objective
        if self._device_objective is None:
            self._device_objective = replace(self.objective, diffusion=self.objective.diffusion.to(t.device))
        return self._device_objective

    def _current_peers(self, step: int) -> Peers | None:
        # A learned variance must see the true spread of x_0.
        if self.settings.loss != "balanced" or self.objective.diffusion.learns_variance or self.own_loss:
            return None
        number = step // PEER_STEPS
        if self._peers is None or self._peers[0] != number:
            values = CPU_PEER_VALUES if self.device.type == "cpu" else DEVICE_PEER_VALUES
            count = max(1, min(MAX_PEERS, values // math.prod(self.pipeline.sample_shape)))
            x0, labels = self.stream.peers(number, count)
            self._peers = number, Peers(x0, self.embedding_rows(labels))
        return self._peers[1]

    def _eligible(self, conditioning: Conditioning, peers: Peers) -> Tensor | None:
        """(B, peers): those that could have been drawn in each picture's place, given what the network is told."""
        if conditioning.labels is None or peers.labels is None:
            return None
        labels = conditioning.labels[:, None]
        return labels.eq(peers.labels) | (labels == self.no_class)


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise InputError("loss must return a tensor that depends on the network's output")
    return loss.mean()
