"""The inputs of each pass: pictures, timesteps, noise, conditioning, and the stable target's peers."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....data.stream import PictureStream
from ....data.training_set import TrainingSet
from ....models import augmentation
from ....models.classes import spare_row
from ....models.conditioning import Conditioning
from ....models.pairing import resized
from ....objectives import Objective
from ....pipeline.pipeline import DDPMPipeline
from ....runtime.devices import send
from ....runtime.seeds import Purpose, addressed_generator
from .settings import DenoisingSettings

# `stable_target`'s peers: how many, within how many values on a CPU and elsewhere, and for how many steps.
MAX_PEERS = 1024
CPU_PEER_VALUES = 2**22
DEVICE_PEER_VALUES = 2**24
PEER_STEPS = 32


class Examples(NamedTuple):
    x0: Tensor
    t: Tensor
    noise: Tensor
    conditioning: Conditioning


class Peers(NamedTuple):
    x0: Tensor
    labels: Tensor | None
    no_class: int | None

    def eligible(self, conditioning: Conditioning) -> Tensor:
        """(B or 1, peers): those that could have been drawn in each picture's place, given what the network is told."""
        eligible = torch.ones(1, len(self.x0), dtype=torch.bool, device=self.x0.device)
        if conditioning.labels is not None and self.labels is not None and self.no_class is not None:
            labels = conditioning.labels[:, None]
            eligible = (labels == self.labels) | (labels == self.no_class)
        if conditioning.augmentation is not None:  # peers are not augmented
            eligible = eligible & ~conditioning.augmentation.any(1, keepdim=True)
        return eligible


class Batches:
    def __init__(
        self,
        data: TrainingSet,
        pipeline: DDPMPipeline,
        objective: Objective,
        settings: DenoisingSettings,
        device: torch.device,
    ) -> None:
        self.stream = PictureStream(data, settings.seed, settings.random_flip, device)
        self.objective = objective
        self.settings = settings
        self.device = device
        self.no_class = spare_row(pipeline.unet)
        self.pairing = pipeline.pairing
        values = CPU_PEER_VALUES if device.type == "cpu" else DEVICE_PEER_VALUES
        self.peer_count = max(1, min(MAX_PEERS, values // math.prod(pipeline.sample_shape)))
        self._peers: tuple[int, Peers] | None = None

    def examples(self, step: int, images_seen: int, slot: int, epochs: float) -> Examples:
        """Draws for the whole step are made and shared out, so that timesteps are stratified over all its passes."""
        settings = self.settings
        size = settings.train_batch_size
        generator = addressed_generator(Purpose.TIMESTEPS, settings.seed, step)
        timesteps = self.objective.timesteps(settings.pictures_per_step, generator).view(size, settings.passes)
        hides_label = torch.rand(size, settings.passes, generator=generator) < settings.label_dropout
        hides_image = torch.rand(size, settings.passes, generator=generator) < settings.label_dropout
        x0, labels, image = self.stream.batch(images_seen + slot * size, size)
        conditioning = Conditioning(self.embedding_rows(labels.masked_fill(hides_label[:, slot], -1)))
        if settings.augment:
            generator = addressed_generator(Purpose.AUGMENTATION, settings.seed, step, slot)
            parameters = augmentation.draw_parameters(size, augmentation.chance_after(epochs), generator)
            x0 = augmentation.augment(x0, parameters)
            image = None if image is None else augmentation.augment(image, parameters)
            conditioning = conditioning._replace(augmentation=send(parameters, self.device))
        if self.pairing:
            image = resized(self.pairing.derive(x0) if image is None else image, x0.shape[2:])
            is_hidden = send(hides_image[:, slot], self.device).view(-1, 1, 1, 1)
            conditioning = conditioning._replace(image=image.masked_fill(is_hidden, 0))
        return Examples(x0, timesteps[:, slot].contiguous(), torch.randn_like(x0), conditioning)

    def peers(self, step: int) -> Peers | None:
        """None where the loss has no stable target."""
        is_balanced = self.settings.loss == "balanced" and not self.settings.has_own_loss
        # A learned variance must see the true spread of x_0, and a paired picture has no peers that fit its condition.
        if not is_balanced or self.objective.diffusion.learns_variance or self.pairing:
            return None
        number = step // PEER_STEPS
        if self._peers is None or self._peers[0] != number:
            drawn = self.stream.peers(number, self.peer_count)
            self._peers = number, Peers(drawn.x0, self.embedding_rows(drawn.labels), self.no_class)
        return self._peers[1]

    def embedding_rows(self, labels: Tensor) -> Tensor | None:
        """On the device, for the data's labels, in which -1 means none."""
        if self.no_class is None:
            return None
        return send(labels.masked_fill(labels < 0, self.no_class), self.device)
