"""One optimizer step: algorithm 1 of the paper."""

import copy
import math
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor

from ..classes import no_class
from ..data.stream import PictureStream
from ..execution import TrainableUNet, channels_last
from ..objectives import Objective, stable_target
from ..pipeline import DDPMPipeline
from ..seeds import Purpose, addressed_generator, addressed_seed
from ..transfer import send
from .config import TrainConfig
from .corpus import Corpus
from .optimizers import Updater
from .recipes import Recipe
from .schedules import EmaSchedule, RateSchedule

# `stable_target`'s peers: how many, within how many values on a CPU and elsewhere, and for how many steps.
MAX_PEERS, CPU_PEER_VALUES, DEVICE_PEER_VALUES, PEER_STEPS = 1024, 2**22, 2**24, 32


class Learner:
    """Trains a copy of the pipeline's network, and keeps the pipeline's own as the moving average."""

    def __init__(
        self,
        accelerator: Accelerator,
        pipeline: DDPMPipeline,
        corpus: Corpus,
        config: TrainConfig,
        recipe: Recipe,
        dtype: torch.dtype,
        compiled: bool,
    ) -> None:
        self.accelerator, self.config, self.recipe = accelerator, config, recipe
        self.device = device = accelerator.device
        self.objective = Objective(pipeline.diffusion, recipe.loss)
        self.stream = PictureStream(corpus.pictures, corpus.members, config.seed, recipe.random_flip, device)
        self.no_class = no_class(pipeline.unet)
        self.slots = config.gradient_accumulation_steps * accelerator.num_processes
        self.pictures_per_step = recipe.train_batch_size * self.slots
        self.rates = RateSchedule(recipe.learning_rate, recipe.lr_scheduler, recipe.lr_warmup_steps)
        self.decays = EmaSchedule(
            recipe.ema_max_decay * config.use_ema, recipe.ema_exponent, config.ema_inv_gamma, config.ema_power
        )

        average = channels_last(pipeline.unet.to(device))
        unet = copy.deepcopy(average).train()
        average.eval()
        if config.gradient_checkpointing:
            unet.enable_gradient_checkpointing()
        self.model = accelerator.prepare(TrainableUNet(unet, dtype))
        self.forward = torch.compile(self.model, dynamic=False) if compiled else self.model
        self.updater = Updater(unet, average, config, recipe, dtype)
        self._peers: tuple[int, Tensor, Tensor] | None = None

    def step(self, step: int, seen: int, progress: float) -> dict[str, Tensor | float]:
        """Optimizer step `step`, counted from 1, on the pictures from position `seen` of the stream.

        Each pass of each process fills one slot of the step, and its draws follow from the slot alone, so
        two processes do what two accumulated passes do.
        """
        size, passes, seed = (self.recipe.train_batch_size, self.config.gradient_accumulation_steps, self.config.seed)
        generator = addressed_generator(Purpose.TIMESTEPS, seed, step)
        timesteps = self.objective.timesteps(self.pictures_per_step, generator).view(size, self.slots)
        unlabelled = torch.rand(size, self.slots, generator=generator) < self.config.label_dropout
        total = torch.zeros((), device=self.device)
        for index in range(passes):
            slot = index * self.accelerator.num_processes + self.accelerator.process_index
            x0, labels = self.stream.batch(seen + slot * size, size)
            self._seed(addressed_seed(Purpose.NOISE, seed, step, slot))
            with nullcontext() if index == passes - 1 else self.accelerator.no_sync(self.model):
                loss = self._loss(step, x0, timesteps[:, slot], labels.masked_fill(unlabelled[:, slot], -1)) / passes
                self.accelerator.backward(loss * self.updater.loss_scale)
            total += loss.detach()
        rate, decay = self.rates.at(step, progress), self.decays.at(step)
        return {"loss": total, "grad_norm": self.updater.step(rate, decay), "lr": rate, "ema_decay": decay}

    def rows(self, labels: Tensor) -> Tensor | None:
        """Embedding rows on the device for labels in which -1 means none."""
        if self.no_class is None:
            return None
        unknown = (labels < 0) | (not self.config.class_conditional)
        return send(labels.masked_fill(unknown, self.no_class), self.device)

    def _seed(self, seed: int) -> None:
        """Dropout draws from the device's default generator, so the noise does too."""
        source = torch.default_generator if self.device.type == "cpu" else torch.get_device_module(self.device)
        source.manual_seed(seed)

    def _loss(self, step: int, x0: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        diffusion, noise = self.objective.diffusion, torch.randn_like(x0)
        x_t = diffusion.q_sample(x0, t, noise)
        output = self.forward(x_t, send(t.contiguous(), self.device), self.rows(labels))
        # A learned variance must see the true spread of x_0.
        if self.recipe.loss == "balanced" and not diffusion.learns_variance:
            peers, peer_labels = self._current_peers(step)
            eligible = None
            if self.config.class_conditional:
                eligible = send((labels[:, None] == peer_labels) | (labels[:, None] < 0), self.device)
            x0, noise = stable_target(diffusion, x0, x_t, noise, t, peers, eligible)
        return self.objective(output, x0, x_t, noise, t).mean()

    def _current_peers(self, step: int) -> tuple[Tensor, Tensor]:
        number = step // PEER_STEPS
        if self._peers is None or self._peers[0] != number:
            values = CPU_PEER_VALUES if self.device.type == "cpu" else DEVICE_PEER_VALUES
            count = max(1, min(MAX_PEERS, values // math.prod(self.stream.pictures.shape)))
            self._peers = number, *self.stream.peers(number, count)
        return self._peers[1:]
