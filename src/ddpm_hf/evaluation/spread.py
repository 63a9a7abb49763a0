"""A job over numbered pictures, shared among the processes."""

from collections.abc import Callable

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from tqdm.auto import tqdm

Tick = Callable[[], object]


def over_pictures(
    job: Callable[[np.ndarray, Tick], Tensor], count: int, batch_size: int, title: str, ticks: int = 1
) -> Tensor:
    """The rows of `job(numbers, tick)` for all numbers below `count`, in order, in every process.

    `job` calls `tick` `ticks` times for each batch, to move the progress bar.
    """
    state = PartialState()
    mine = np.array_split(np.arange(count), state.num_processes)[state.process_index]
    batches = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
    with tqdm(total=len(batches) * ticks, desc=title, leave=False, disable=not state.is_main_process) as progress:
        # Arrays travel between processes by value; tensors would bring their device.
        rows = [job(numbers, progress.update).numpy() for numbers in batches]
    return torch.from_numpy(np.concatenate(gather_object(rows)))
