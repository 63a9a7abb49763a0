"""Running alone, or as one of several processes under `accelerate launch`."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import psutil
import torch
import torch.distributed as distributed
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather, gather_object, get_int_from_env, parse_flag_from_env, reduce
from torch import Tensor

from ..config.options import DeviceOptions
from ..errors import InputError, RunError, flag
from .devices import best_device, find_device
from .progress import progress_bar

# The other processes wait while the first decodes the data.
GROUP_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Processes:
    """This process's place among those of a job. Every process must make the same calls, in the same order."""

    device: torch.device
    count: int = 1
    index: int = 0

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def on_main[T](self, job: Callable[[], T]) -> T:
        """Run `job` in the first process, and hand its result or its error to all, so that none is left waiting."""
        if self.count == 1:
            return job()
        result, failure = None, None
        if self.is_main:
            try:
                result = job()
            except (InputError, RunError, OSError) as error:
                failure = error
        result, failure = broadcast_object_list([result, failure])
        if failure:
            raise failure
        return result  # type: ignore[return-value]

    def wait(self) -> None:
        """Wait until all have come this far."""
        self.largest(0)

    def largest(self, *values: float) -> list[float]:
        """Return each value's maximum over the processes. With several, the host waits for its device."""
        if self.count == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float32, device=self.device)
        return gather(shared[None]).amax(0).tolist()

    def mean(self, tensor: Tensor) -> Tensor:
        """Average `tensor` over the processes, in place."""
        return tensor if self.count == 1 else tensor.copy_(reduce(tensor, "mean"))

    def gather[T](self, items: list[T]) -> list[T]:
        """Join the lists of all processes, in order."""
        return items if self.count == 1 else gather_object(items)

    def map(self, job: Callable[[np.ndarray], Tensor], indices: np.ndarray, batch_size: int, title: str = "") -> Tensor:
        """Share `indices` among the processes, run `job` on them in batches, and return all its rows to each."""
        mine = np.array_split(indices, self.count)[self.index]
        batches = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
        progress = progress_bar(title, len(batches), iterable=batches, disable=not (title and self.is_main))
        rows = [job(batch).numpy() for batch in progress]  # tensors would bring their device to the other processes
        return torch.from_numpy(np.concatenate(self.gather(rows)))


def start_processes(options: DeviceOptions) -> Processes:
    """Join the other processes, if any, and give this one its share of the CPU."""
    asked = None if options.device is None else find_device(options.device)
    launched = get_int_from_env(["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"], 1)
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or (launched > 1 and str(asked) == "cpu")
    had_group = distributed.is_available() and distributed.is_initialized()
    state = PartialState(cpu=on_cpu, timeout=GROUP_TIMEOUT)
    if launched != state.num_processes:
        raise InputError(
            f"{launched} processes were launched, but they would not be synchronised. "
            "Without GPUs, set ACCELERATE_USE_CPU=true before `accelerate launch`"
        )
    if state.distributed_type == "XLA":
        raise InputError("TPUs are not supported; launch on GPUs or CPUs")
    if launched > 1 and not had_group:
        atexit.register(_leave_group)  # not sooner, since a script may start several jobs
    if launched > 1 and asked is not None and (asked.type != state.device.type or ":" in str(options.device)):
        raise InputError(f"the launcher gives each process its device, so leave out {flag('device', options.device)}")
    device = find_device(state.device) if launched > 1 else asked or best_device()
    if device.type == "cpu":
        device = torch.device("cpu")  # Accelerate numbers it, which safetensors rejects
    elif device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # Triton launches on the current one
    _set_threads(options.num_threads, device)
    return Processes(device, state.num_processes, state.process_index)


def _leave_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _set_threads(threads: int | None, device: torch.device) -> None:
    # `accelerate launch` sets OMP_NUM_THREADS=1 unasked, which suits GPUs and starves a CPU run.
    is_starved = device.type == "cpu" and "ACCELERATE_MIXED_PRECISION" in os.environ and torch.get_num_threads() == 1
    if threads is None and is_starved:
        threads = max(1, _cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if threads:
        torch.set_num_threads(threads)


def _cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical
