"""CUDA graphs. Launching a network's kernels one by one takes the host longer than the GPU takes to run them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...runtime.devices import map_tensors, tensors_in

# Calls before the capture. They build kernels and create an optimizer's state.
EAGER_CALLS = 2


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class Graph:
    """Runs `function` a few times, then records its kernels once and replays them.

    Every call must have tensors of the same shapes, on `device`; they may be nested in tuples. Python side effects
    are not replayed, and every other tensor that `function` reads or writes must keep its address.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls = 0
        self._recording: tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor] | None = None

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """`function` is the same at every call. It is not kept, so that its owner is freed without a collection."""
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= EAGER_CALLS:
                return self._run_aside(function, arguments)
            if self._recording is None:
                self._recording = self._record(function, arguments)
            graph, inputs, output = self._recording
            for kept, argument in zip(inputs, tensors_in(arguments), strict=True):
                kept.copy_(argument)
            graph.replay()
            return output.clone()

    def _run_aside(self, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tensor:
        """PyTorch asks that the calls before a capture run on a side stream."""
        main, side = torch.cuda.current_stream(), _side_stream(self.device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            output = function(*arguments)
        main.wait_stream(side)
        return output

    def _record(
        self, function: Callable[..., Tensor], arguments: tuple[Any, ...]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        graph = torch.cuda.CUDAGraph()
        inputs = map_tensors(torch.clone, arguments)
        # `thread_local` lets other threads, such as NCCL's watchdog, go on using CUDA meanwhile.
        with torch.cuda.graph(graph, stream=_side_stream(self.device), capture_error_mode="thread_local"):
            output = function(*inputs)
        return graph, tensors_in(inputs), output
