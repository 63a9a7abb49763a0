"""One optimizer step of any task: its passes, their gradients and the update."""

import logging
from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..errors import InputError, first_line, flag, is_out_of_memory
from ..runtime.devices import exact_fp32, map_tensors
from ..runtime.processes import Processes
from ..runtime.seeds import Purpose, addressed_seed
from .graphed import GraphedStep
from .optimizers import Updater
from .schedules import EmaSchedule, RateSchedule
from .tasks.base import Batch, Task

logger = logging.getLogger(__name__)

# Room that a pass must leave, in copies of the weights: two for the optimizer, one for summed gradients, one to spare.
RESERVED_COPIES = 4


class Stepper:
    """Takes the steps of `task`. `is_batch_chosen` says that the user set the batch, which is then not split."""

    def __init__(self, task: Task, processes: Processes, is_batch_chosen: bool) -> None:
        self.task = task
        self.processes = processes
        self.settings = settings = task.settings
        self.updater = Updater(task.network, task.pipeline.unet, settings)
        self.rates = RateSchedule(settings.learning_rate, settings.lr_scheduler, settings.lr_warmup_steps)
        self.decays = EmaSchedule(
            settings.ema_max_decay * settings.use_ema,
            settings.ema_exponent,
            settings.ema_inv_gamma,
            settings.ema_power,
            keeps_start=settings.network == "pretrained",
        )
        # False from the start of an update until the trainer has counted the step; such a state must not be saved.
        self.is_between_steps = True
        self.pieces = 1  # into which each pass is split
        self.network: Any = task.network
        self.parallel: DistributedDataParallel | None = None
        self.graphed: GraphedStep | None = None

        if settings.gradient_checkpointing:
            task.network.unet.enable_gradient_checkpointing()
        if task.device.type != "cpu":  # a CPU's memory does not run out with an error
            self._fit_memory(is_batch_chosen)
        if can_record(task):
            self.graphed = GraphedStep(self.updater, processes)
        elif processes.count > 1:
            self.network = self.parallel = DistributedDataParallel(task.network)
        if settings.compile:
            self._compile()

    def step(self, step: int, images_seen: int, progress: float) -> dict[str, Tensor | float]:
        """Optimizer step `step`, counted from 1, with `progress` of the run spent before it."""
        loss = torch.zeros((), device=self.task.device)
        passes = self.settings.gradient_accumulation_steps
        for index in range(passes):
            pieces = self._pieces(step, images_seen, index * self.processes.count + self.processes.index)
            for number, piece in enumerate(pieces, 1):
                is_last = index == passes - 1 and number == len(pieces)
                with nullcontext() if is_last else self._without_sync():
                    loss += self._add_gradients(piece)
        rate = self.rates.at(step, progress)
        decay = self.decays.at(step)
        self.is_between_steps = False
        grad_norm = (self.graphed or self.updater).step(rate, decay)
        return {"loss": loss, "grad_norm": grad_norm, "lr": rate, "ema_decay": decay}

    def _pieces(self, step: int, images_seen: int, slot: int) -> list[Batch]:
        """The pictures, timesteps and noise of a pass do not depend on how it is split."""
        device = self.task.device
        generator = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
        generator.manual_seed(addressed_seed(Purpose.NOISE, self.settings.seed, step, slot))
        batch = self.task.batch(step, images_seen, slot)
        size = self.settings.train_batch_size // self.pieces
        parts = [itemgetter(slice(number * size, (number + 1) * size)) for number in range(self.pieces)]
        return [batch._replace(rows=map_tensors(part, batch.rows)) for part in parts]

    def _without_sync(self) -> AbstractContextManager[Any]:
        return self.parallel.no_sync() if self.parallel else nullcontext()

    def _add_gradients(self, batch: Batch) -> Tensor:
        """Returns the batch's share of the step's loss."""
        with exact_fp32(self.settings.dtype, self.task.device):
            if self.graphed:
                return self.graphed.backward(self._backward, batch, self.task.phase)
            return self._backward(batch)

    def _backward(self, batch: Batch) -> Tensor:
        loss = self.task.loss(self.network, batch) / (self.settings.gradient_accumulation_steps * self.pieces)
        (loss * self.updater.loss_scale).backward()
        return loss.detach()

    def _rehearse(self) -> None:
        """One piece's forward and backward pass, which leaves no trace."""
        try:
            with self._without_sync():
                self._add_gradients(self._pieces(1, 0, self.processes.index)[0])
        finally:
            self.task.network.zero_grad()

    def _fit_memory(self, is_batch_chosen: bool) -> None:
        """Split passes until they fit, and recompute activations if a single picture does not."""
        size = self.settings.train_batch_size
        unet = self.task.network.unet
        splits = [pieces for pieces in range(1, size + 1) if size % pieces == 0]
        for self.pieces in splits:
            if self._fits():
                break
            if is_batch_chosen and size > 1:
                raise InputError(
                    f"{flag('train_batch_size', size)} does not fit the memory of {self.task.device}; leave it out, "
                    f"or lower it and raise {flag('gradient_accumulation_steps')}"
                )
        else:
            unet.enable_gradient_checkpointing()
            if not self._fits():
                raise InputError(
                    f"not even one picture fits the memory of {self.task.device}; lower {flag('resolution')}, or "
                    f"choose a smaller {flag('model')}"
                )
            logger.info("To fit the memory, activations are recomputed")
        if self.pieces > 1:
            logger.info("To fit the memory, each batch of %d runs in %d passes", size, self.pieces)

    def _fits(self) -> bool:
        """On every process."""
        values = RESERVED_COPIES * sum(parameter.numel() for parameter in self.updater.parameters)
        has_failed = False
        try:
            reserve = torch.empty(values, device=self.task.device)
            self._rehearse()
            del reserve
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            has_failed = True
        return not self.processes.largest(has_failed)[0]

    def _compile(self) -> None:
        """Before the run's clock starts."""
        logger.info("Compiling the network, which may take minutes that do not count as training")
        eager = self.network
        try:
            self.network = torch.compile(eager, dynamic=False)
            self._rehearse()
        except Exception as error:  # a missing compiler, header or Triton each fail their own way
            logger.warning("Cannot compile (%s); going on without that", first_line(error))
            self.network = eager


def can_record(task: Task) -> bool:
    """Recomputing activations saves and restores the generator's state, which a graph cannot record."""
    return task.can_be_recorded and task.network.fused and not task.network.unet.is_gradient_checkpointing
