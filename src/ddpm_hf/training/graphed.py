"""A training step as two CUDA graphs: one pass with its gradients, and the update."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as distributed
from torch import Tensor

from ..execution import Graph, TrainableUNet
from ..transfer import send
from .optimizers import Updater
from .settings import RunSettings

# Gradients start at multiples of this many values, so that PyTorch's list kernels can use wide loads.
ALIGNMENT = 4


def can_record(network: TrainableUNet, settings: RunSettings) -> bool:
    """Recomputing activations saves and restores the generator's state, which a graph cannot record."""
    return network.fused and not settings.gradient_checkpointing


class GraphedStep:
    """Passes add their gradients into one flat buffer, whose address both graphs know.

    DistributedDataParallel's hooks would not run in a replay, so processes average that buffer themselves.
    """

    def __init__(self, updater: Updater, processes: int) -> None:
        self.updater, self.processes = updater, processes
        self.parameters = updater.parameters
        self.device = self.parameters[0].device
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self.parameters]
        self.flat = torch.zeros(sum(sizes), device=self.device)
        self.gradients = [
            part.as_strided(parameter.shape, parameter.stride())
            for part, parameter in zip(self.flat.split(sizes), self.parameters)
        ]
        self.pass_graph, self.update_graph = Graph(self.device), Graph(self.device)

    def backward(self, one_pass: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        """Call `one_pass(*inputs)`, which fills each parameter's `grad` and returns the loss."""
        on_device = [None if tensor is None else send(tensor, self.device) for tensor in inputs]
        return self.pass_graph.run(partial(self._accumulate, one_pass), *on_device)

    def step(self, learning_rate: float, ema_decay: float) -> Tensor:
        """As `Updater.step`."""
        if self.processes > 1:
            distributed.all_reduce(self.flat.div_(self.processes))
        return self.update_graph.run(self._update, send(torch.tensor([learning_rate, ema_decay]), self.device))

    def _accumulate(self, one_pass: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        loss = one_pass(*inputs)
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
