"""Running as one of several processes under `accelerate launch`."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from .errors import InputError, RunError

T = TypeVar("T")
# The other processes wait while the first decodes the data.
GROUP_TIMEOUT = timedelta(hours=2)


def start_processes(threads: int | None = None) -> PartialState:
    """Join the other processes, if any, and give this one its share of the CPU."""
    on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
    state = PartialState(cpu=on_cpu, timeout=GROUP_TIMEOUT)
    if int(os.environ.get("WORLD_SIZE", 1)) != state.num_processes:
        raise InputError(
            f"{os.environ.get('WORLD_SIZE')} processes were launched, but they would not be synchronised. "
            "Without GPUs, set ACCELERATE_USE_CPU=true before `accelerate launch`"
        )
    # `accelerate launch` sets OMP_NUM_THREADS=1 unasked, which suits GPUs and starves a CPU run.
    if (
        threads is None
        and state.device.type == "cpu"
        and "ACCELERATE_MIXED_PRECISION" in os.environ
        and torch.get_num_threads() == 1
    ):
        threads = max(1, _cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if threads:
        torch.set_num_threads(threads)
    return state


def _cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


def on_main(state: PartialState, job: Callable[[], T]) -> T:
    """Run `job` in the first process, and hand its result or its error to all, so that none is left waiting."""
    if state.num_processes == 1:
        return job()
    result, failure = None, None
    if state.is_main_process:
        try:
            result = job()
        except (InputError, RunError, OSError) as error:
            failure = error
    result, failure = broadcast_object_list([result, failure])
    if failure:
        raise failure
    return result  # type: ignore[return-value]
