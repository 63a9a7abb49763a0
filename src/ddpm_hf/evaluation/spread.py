"""A job over numbered pictures, shared among the processes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..runtime.processes import Processes
from ..runtime.progress import progress_bar

Tick = Callable[[], object]


def over_pictures(
    processes: Processes,
    job: Callable[[np.ndarray, Tick], Tensor],
    count: int,
    batch_size: int,
    title: str,
    ticks: int = 1,
) -> Tensor:
    """The rows of `job(numbers, tick)` for all numbers below `count`, in order, in every process.

    `job` calls `tick` `ticks` times for each batch, to move the progress bar.
    """
    mine = np.array_split(np.arange(count), processes.count)[processes.index]
    batches = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
    with progress_bar(title, len(batches) * ticks, disable=not processes.is_main) as progress:
        # Arrays travel between processes by value; tensors would bring their device.
        rows = [job(numbers, progress.update).numpy() for numbers in batches]
    return torch.from_numpy(np.concatenate(processes.gather(rows)))
