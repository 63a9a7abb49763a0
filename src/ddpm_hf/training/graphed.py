"""A training step as two CUDA graphs: one pass with its gradients, and the update."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from ..models.execution import Graph
from ..runtime.devices import map_tensors, send
from ..runtime.processes import Processes
from .optimizers import Updater
from .tasks.base import Batch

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

    def backward(self, one_pass: Callable[[Batch], Tensor], batch: Batch, phase: Hashable) -> Tensor:
        """Call `one_pass`, which fills each parameter's `grad` and returns the loss. A new `phase` records it anew."""
        if phase != self.phase:
            self.pass_graph = Graph(self.device)
            self.phase = phase
        on_device = map_tensors(partial(send, device=self.device), batch)
        return self.pass_graph.run(partial(self._accumulate, one_pass), on_device)

    def step(self, learning_rate: float, ema_decay: float) -> Tensor:
        """As `Updater.step`."""
        self.processes.mean(self.flat)
        return self.update_graph.run(self._update, send(torch.tensor([learning_rate, ema_decay]), self.device))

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
