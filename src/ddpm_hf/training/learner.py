"""One optimizer step: algorithm 1 of the paper."""

import copy
import math
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from ..classes import spare_row
from ..data.stream import PictureStream
from ..execution import TrainableUNet, exact_fp32, lay_out
from ..objectives import Objective, stable_target
from ..pipeline import DDPMPipeline
from ..seeds import Purpose, addressed_generator, addressed_seed
from ..transfer import send
from .corpus import Corpus
from .graphed import GraphedStep, can_record
from .optimizers import Updater
from .schedules import EmaSchedule, RateSchedule
from .settings import RunSettings

# `stable_target`'s peers: how many, within how many values on a CPU and elsewhere, and for how many steps.
MAX_PEERS, CPU_PEER_VALUES, DEVICE_PEER_VALUES, PEER_STEPS = 1024, 2**22, 2**24, 32


class Learner:
    """Trains a copy of the pipeline's network, and keeps the pipeline's own as the moving average."""

    def __init__(
        self,
        accelerator: Accelerator,
        pipeline: DDPMPipeline,
        corpus: Corpus,
        settings: RunSettings,
        dtype: torch.dtype,
    ) -> None:
        self.accelerator, self.settings = accelerator, settings
        self.dtype = dtype
        self.device = device = accelerator.device
        self.objective = Objective(pipeline.diffusion, settings.loss)
        self.stream = PictureStream(corpus.pictures, corpus.members, settings.seed, settings.random_flip, device)
        self.no_class = spare_row(pipeline.unet)
        self.rates = RateSchedule(settings.learning_rate, settings.lr_scheduler, settings.lr_warmup_steps)
        self.decays = EmaSchedule(
            settings.ema_max_decay * settings.use_ema,
            settings.ema_exponent,
            settings.ema_inv_gamma,
            settings.ema_power,
            keeps_start=settings.network == "pretrained",
        )

        unet = copy.deepcopy(pipeline.unet.to(device)).train()
        if settings.gradient_checkpointing:
            unet.enable_gradient_checkpointing()
        trainable = TrainableUNet(unet, dtype, settings.compile)
        self.updater = Updater(unet, lay_out(pipeline.unet, trainable.layout).eval(), settings, dtype)
        is_graphed = can_record(trainable, settings)
        self.graphed = GraphedStep(self.updater, accelerator.num_processes) if is_graphed else None
        self.model = trainable if is_graphed else accelerator.prepare(trainable)
        self.forward = torch.compile(self.model, dynamic=False) if settings.compile else self.model
        self.device_objective = (
            Objective(pipeline.diffusion.to(device), settings.loss) if is_graphed else self.objective
        )
        # False from the start of an update until the loop has counted the step; such a state must not be saved.
        self.is_between_steps = True
        self._peers: tuple[int, Tensor, Tensor | None] | None = None

    def step(self, step: int, seen: int, progress: float) -> dict[str, Tensor | float]:
        """Optimizer step `step`, counted from 1, on the pictures from position `seen` of the stream.

        Each pass of each process fills one slot of the step, and its draws follow from the slot alone, so
        two processes do what two accumulated passes do.
        """
        settings = self.settings
        size, passes, seed = settings.train_batch_size, settings.gradient_accumulation_steps, settings.seed
        generator = addressed_generator(Purpose.TIMESTEPS, seed, step)
        timesteps = self.objective.timesteps(settings.pictures_per_step, generator).view(size, settings.passes)
        unlabelled = torch.rand(size, settings.passes, generator=generator) < settings.label_dropout
        total = torch.zeros((), device=self.device)
        for index in range(passes):
            slot = index * self.accelerator.num_processes + self.accelerator.process_index
            x0, labels = self.stream.batch(seen + slot * size, size)
            t = timesteps[:, slot].contiguous()
            rows = self.rows(labels.masked_fill(unlabelled[:, slot], -1))
            inputs = (x0, t, rows, *self._current_peers(step))
            self._seed(addressed_seed(Purpose.NOISE, seed, step, slot))
            syncing = nullcontext() if index == passes - 1 else self.accelerator.no_sync(self.model)
            with syncing, exact_fp32(self.dtype):
                total += self.graphed.backward(self._backward, *inputs) if self.graphed else self._backward(*inputs)
        rate, decay = self.rates.at(step, progress), self.decays.at(step)
        self.is_between_steps = False
        grad_norm = (self.graphed or self.updater).step(rate, decay)
        return {"loss": total, "grad_norm": grad_norm, "lr": rate, "ema_decay": decay}

    def rows(self, labels: Tensor) -> Tensor | None:
        """Embedding rows on the device for labels in which -1 means none."""
        if self.no_class is None:
            return None
        unknown = (labels < 0) | (not self.settings.class_conditional)
        return send(labels.masked_fill(unknown, self.no_class), self.device)

    def _seed(self, seed: int) -> None:
        """Dropout draws from the device's default generator, so the noise does too."""
        source = torch.default_generator if self.device.type == "cpu" else torch.get_device_module(self.device)
        source.manual_seed(seed)

    def _backward(self, *inputs: Any) -> Tensor:
        """Add one pass to the gradients; returns its share of the step's loss."""
        loss = self._loss(*inputs) / self.settings.gradient_accumulation_steps
        self.accelerator.backward(loss * self.updater.loss_scale)
        return loss.detach()

    def _loss(
        self, x0: Tensor, t: Tensor, rows: Tensor | None, peers: Tensor | None, peer_rows: Tensor | None
    ) -> Tensor:
        objective, noise = self.device_objective, torch.randn_like(x0)
        x_t = objective.diffusion.q_sample(x0, t, noise)
        output = self.forward(x_t, send(t, self.device), rows)
        if peers is not None:
            eligible = None
            if rows is not None and peer_rows is not None and self.settings.class_conditional:
                eligible = (rows[:, None] == peer_rows) | (rows[:, None] == self.no_class)
            x0, noise = stable_target(objective.diffusion, x0, x_t, noise, t, peers, eligible)
        return objective(output, x0, x_t, noise, t).mean()

    def _current_peers(self, step: int) -> tuple[Tensor | None, Tensor | None]:
        """The stable target's pictures and their embedding rows, if the loss has one."""
        # A learned variance must see the true spread of x_0.
        if self.settings.loss != "balanced" or self.objective.diffusion.learns_variance:
            return None, None
        number = step // PEER_STEPS
        if self._peers is None or self._peers[0] != number:
            values = CPU_PEER_VALUES if self.device.type == "cpu" else DEVICE_PEER_VALUES
            count = max(1, min(MAX_PEERS, values // math.prod(self.stream.pictures.shape)))
            peers, labels = self.stream.peers(number, count)
            self._peers = number, peers, self.rows(labels)
        return self._peers[1:]
