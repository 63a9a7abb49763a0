"""One optimizer step of any task: its passes, their gradients and the update."""

import logging
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, first_line, flag, is_out_of_memory
from ..runtime.devices import exact_fp32, map_tensors, send
from ..runtime.graphs import Graph, release_graphs
from ..runtime.processes import Processes
from ..runtime.seeds import Purpose, addressed_seed
from .optimizers import Updater, ema_decay_at, learning_rate_at
from .run import Run
from .task import Batch, Task

logger = logging.getLogger(__name__)

# Room that a pass must leave, in copies of the weights: two for the optimizer, one for summed gradients, one to spare.
RESERVED_COPIES = 4


class Stepper:
    """Takes the steps of `task`, through the run's accelerator."""

    def __init__(self, task: Task, run: Run) -> None:
        self.task = task
        self.accelerator = run.accelerator
        self.processes = run.processes
        self.config = config = task.config
        self.updater = Updater(task.network, task.averages, config)
        # False from the start of an update until the trainer has counted the step; such a state must not be saved.
        self.is_between_steps = True
        self.micro_batches = 1  # into which each pass is split
        self.network: Any = task.network
        self.graphed: GraphedStep | None = None

        if config.gradient_checkpointing:
            task.network.unet.enable_gradient_checkpointing()
        if task.device.type != "cpu":  # a CPU's memory does not run out with an error
            self._fit_memory()
        if can_record(task):
            self.graphed = GraphedStep(self.updater, run.processes)
        else:  # it averages the gradients, and compiles if the launcher asked for that
            self.network = self.accelerator.prepare_model(task.network, device_placement=False)
            self.accelerator._models.remove(task.network)  # or a caller's own `save_state` would save it too
        if config.compile:
            self._compile()

    def step(self, step: int, images_seen: int, progress: float) -> dict[str, Tensor | float]:
        """Take optimizer step `step`, counted from 1, with `progress` of the run spent before it."""
        while (loss := self._try_passes(step, images_seen)) is None:
            self._use_less_memory()
        rate = learning_rate_at(self.config, step, progress)
        decay = ema_decay_at(self.config, step)
        self.is_between_steps = False
        grad_norm = (self.graphed or self.updater).step(rate, decay)
        return {"loss": loss, "grad_norm": grad_norm, "lr": rate, "ema_decay": decay}

    def _try_passes(self, step: int, images_seen: int) -> Tensor | None:
        """Return the loss of a step's passes. If memory runs out, drop their gradients and return None."""
        try:
            return self._run_passes(step, images_seen)
        except (RuntimeError, MemoryError) as error:
            # DistributedDataParallel cannot take a pass back, and the other processes would wait for its gradients.
            if not is_out_of_memory(error) or (self.processes.count > 1 and not self.graphed):
                raise
        self.task.network.zero_grad()
        if self.graphed:
            self.graphed.flat.zero_()
        return None

    def _run_passes(self, step: int, images_seen: int) -> Tensor:
        backward: Callable[[Batch], Tensor] = self._backward
        if self.graphed:
            phase = self.task.phase, self.micro_batches
            backward = partial(self.graphed.backward, backward, phase=phase, records=can_record(self.task))
        passes = self.config.gradient_accumulation_steps
        loss = torch.zeros((), device=self.task.device)
        for index in range(passes):
            parts = self._micro_batches(step, images_seen, index * self.processes.count + self.processes.index)
            for number, part in enumerate(parts, 1):
                is_last = index == passes - 1 and number == len(parts)
                with nullcontext() if is_last else self.accelerator.no_sync(self.network):
                    loss += backward(part)
        return loss

    def _micro_batches(self, step: int, images_seen: int, pass_index: int) -> list[Batch]:
        """Split a pass. Its pictures, timesteps and noise do not depend on how it is split."""
        device = self.task.device
        generator = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
        generator.manual_seed(addressed_seed(Purpose.NOISE, self.config.seed, step, pass_index))
        batch = self.task.batch(step, images_seen, pass_index)
        size = self.config.train_batch_size // self.micro_batches
        parts = [itemgetter(slice(number * size, (number + 1) * size)) for number in range(self.micro_batches)]
        return [batch._replace(rows=map_tensors(part, batch.rows)) for part in parts]

    def _backward(self, batch: Batch) -> Tensor:
        """Run a micro-batch forwards and backwards, and return its share of the step's loss."""
        with exact_fp32(self.task.dtype, self.task.device):
            loss = self.task.loss(self.network, batch) / (self.config.gradient_accumulation_steps * self.micro_batches)
            (loss * self.updater.loss_scale).backward()
        return loss.detach()

    def _dry_run(self) -> None:
        """Run one micro-batch forwards and backwards, and leave no trace."""
        try:
            with self.accelerator.no_sync(self.network):
                self._backward(self._micro_batches(1, 0, self.processes.index)[0])
        finally:
            self.task.network.zero_grad()

    def _fit_memory(self) -> None:
        """Find a micro-batch that fits, before the run changes its folder. A step may still have to shrink it."""
        while not self._fits():
            self._use_less_memory()

    def _use_less_memory(self) -> None:
        """Split each pass further, or else recompute activations. Its pictures, timesteps and noise stay the same."""
        size = self.config.train_batch_size
        unet = self.task.network.unet
        release_graphs()
        if self.micro_batches < size:
            self.micro_batches = next(parts for parts in range(self.micro_batches + 1, size + 1) if size % parts == 0)
            logger.info("To fit the memory, each batch of %d runs in %d passes", size, self.micro_batches)
        elif not unet.is_gradient_checkpointing:
            unet.enable_gradient_checkpointing()
            logger.info("To fit the memory, activations are recomputed")
        else:
            raise InputError(
                f"not even one picture fits the memory of {self.task.device}; lower {flag('resolution')}, or "
                f"choose a smaller {flag('model')}"
            )

    def _fits(self) -> bool:
        """Tell whether a micro-batch fits the memory of every process."""
        values = RESERVED_COPIES * sum(parameter.numel() for parameter in self.updater.parameters)
        has_failed = False
        try:
            reserve = torch.empty(values, device=self.task.device)
            self._dry_run()
            del reserve
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            has_failed = True
        return not self.processes.largest(has_failed)[0]

    def _compile(self) -> None:
        """Compile the network, before the run's clock starts."""
        logger.info("Compiling the network, which may take minutes that do not count as training")
        eager, is_launchers = self.network, self.accelerator.state.dynamo_plugin.backend != "NO"
        try:
            self.network = eager if is_launchers else torch.compile(eager, dynamic=False)
            self._dry_run()
        except Exception as error:  # a missing compiler, header or Triton each fail their own way
            if is_launchers:
                raise InputError(f"cannot compile with Accelerate's dynamo_backend: {first_line(error)}") from error
            logger.warning("Cannot compile (%s); going on without that", first_line(error))
            self.network = eager


def can_record(task: Task) -> bool:
    """Tell whether a CUDA graph can replay the step. Recomputed activations restore a generator, which it cannot."""
    return task.can_be_recorded and task.network.fused and not task.network.unet.is_gradient_checkpointing


# Gradients start at multiples of this many values, so that PyTorch's list kernels can use wide loads.
ALIGNMENT = 4


class GraphedStep:
    """Passes add their gradients into one flat buffer, whose address both graphs know.

    DistributedDataParallel's hooks would not run in a replay, so processes average that buffer themselves.
    """

    def __init__(self, updater: Updater, processes: Processes) -> None:
        self.updater = updater
        self.processes = processes
        self.parameters = updater.parameters
        self.device = self.parameters[0].device
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self.parameters]
        self.flat = torch.zeros(sum(sizes), device=self.device)
        self.gradients = [
            part.as_strided(parameter.shape, parameter.stride())
            for part, parameter in zip(self.flat.split(sizes), self.parameters)
        ]
        self.pass_graph = Graph(self.device)
        self.update_graph = Graph(self.device)
        self.phase: Hashable = None

    def backward(self, one_pass: Callable[[Batch], Tensor], batch: Batch, phase: Hashable, records: bool) -> Tensor:
        """Call `one_pass`, which fills each parameter's `grad` and returns the loss. A new `phase` records it anew."""
        if phase != self.phase:
            release_graphs()  # the calls before the new recording need the memory of the old
            self.pass_graph = Graph(self.device)
            self.phase = phase
        on_device = map_tensors(partial(send, device=self.device), batch)
        accumulate = partial(self._accumulate, one_pass)
        return self.pass_graph.run(accumulate, on_device) if records else accumulate(on_device)

    def step(self, learning_rate: float, ema_decay: float) -> Tensor:
        """Average the gradients over the processes, and do as `Updater.step`."""
        self.processes.mean(self.flat)
        rate_and_decay = send(torch.tensor([learning_rate, ema_decay]), self.device)
        if not self.update_graph.is_recorded:
            release_graphs()  # an update that runs out of memory cannot be taken back, so it gets that of the passes
        return self.update_graph.run(self._update, rate_and_decay)

    def _accumulate(self, one_pass: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        loss = one_pass(batch)
        torch._foreach_add_(self.gradients, [parameter.grad for parameter in self.parameters])  # type: ignore[misc]
        for parameter in self.parameters:
            parameter.grad = None
        return loss

    def _update(self, rate_and_decay: Tensor) -> Tensor:
        for parameter, gradient in zip(self.parameters, self.gradients):
            parameter.grad = gradient
        norm = self.updater.step(*rate_and_decay.unbind())
        self.flat.zero_()
        return norm
