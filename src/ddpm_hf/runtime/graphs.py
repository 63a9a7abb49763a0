"""CUDA graphs, and running within the memory that they leave.

Launching a network's kernels one by one takes the host longer than the GPU takes to run them. A graph launches them
all at once, but holds the memory of its temporaries for as long as it exists.
"""

import gc
import threading
from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..errors import is_out_of_memory
from .devices import map_tensors, tensors_in

# Calls before the capture. They build kernels and create an optimizer's state.
EAGER_CALLS = 2


class Recording(NamedTuple):
    graph: Any
    stream: tuple[int, int]  # the one that replays it
    inputs: list[Tensor]
    output: Tensor


# The graphs of a stream share one pool of memory, so each output must be copied before another graph runs.
_recordings: WeakKeyDictionary[Any, Recording] = WeakKeyDictionary()
_lock = threading.RLock()


def release_graphs() -> None:
    """Give the memory of all graphs back. Each is recorded again when it is next used."""
    with _lock:
        _recordings.clear()


def _current_stream() -> tuple[int, int]:
    stream = torch.cuda.current_stream()
    return stream.device_index, stream.cuda_stream


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all captures, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class Graph:
    """Runs `function` a few times, then records its kernels once and replays them.

    Every call must have tensors of the same shapes, on `device`; they may be nested in tuples. Python side effects
    are not replayed, and every other tensor that `function` reads or writes must keep its address.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls = 0

    @property
    def is_recorded(self) -> bool:
        return self in _recordings

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Run `function`, which is the same at every call. It is not kept, so its owner needs no collection."""
        with _lock, torch.cuda.device(self.device):
            if self.calls < EAGER_CALLS:
                output = self._run_aside(function, arguments)
                self.calls += 1
                return output
            if not self.is_recorded or _recordings[self].stream != _current_stream():
                _recordings[self] = self._record(function, arguments)
            graph, _, inputs, output = _recordings[self]
            result = torch.empty_like(output)  # first, so that memory cannot run out once the graph has had its effect
            for kept, argument in zip(inputs, tensors_in(arguments), strict=True):
                kept.copy_(argument)
            graph.replay()
            return result.copy_(output)

    def _run_aside(self, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tensor:
        """Run on a side stream, as PyTorch asks of the calls before a capture."""
        main, side = torch.cuda.current_stream(), _side_stream(self.device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                return function(*arguments)
        finally:
            main.wait_stream(side)

    def _record(self, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Recording:
        graph, stream, side = torch.cuda.CUDAGraph(), _current_stream(), _side_stream(self.device)
        inputs = map_tensors(torch.clone, arguments)
        sharing = [other.graph for other in _recordings.values() if other.stream == stream]
        pool = sharing[0].pool() if sharing else None
        was_collecting = gc.isenabled()
        gc.disable()  # a collection that freed another graph would spoil this one (pytorch#161037)
        try:
            # `thread_local` lets other threads, such as NCCL's watchdog, go on using CUDA meanwhile.
            with torch.cuda.graph(graph, pool=pool, stream=side, capture_error_mode="thread_local"):
                output = function(*inputs)
        finally:
            if was_collecting:
                gc.enable()
        return Recording(graph, stream, tensors_in(inputs), output)


class Splitter:
    """Takes at most `size` rows at once. Whenever memory runs out, it releases the graphs and halves that for good."""

    def __init__(self, size: int = 2**31) -> None:
        self.size = size

    def run(self, function: Callable[..., Tensor], *inputs: Any, most: int = 2**31) -> Tensor:
        """Return `function(*inputs)`, whose tensors all have one row for each item, with at `most` so many at once."""
        count = len(tensors_in(inputs)[0])
        outputs: list[Tensor] = []
        done = failed_size = 0
        while done < count:
            size = min(self.size, most, count - done)
            try:
                outputs.append(function(*map_tensors(itemgetter(slice(done, done + size)), inputs)))
                done += size
            except (RuntimeError, MemoryError) as error:
                if failed_size == 1 or not is_out_of_memory(error):
                    raise
                release_graphs()
                failed_size = size
                self.size = (size + 1) // 2
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
