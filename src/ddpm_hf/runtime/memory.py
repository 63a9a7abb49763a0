"""Running a batch in pieces that fit the device's memory."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..errors import is_out_of_memory
from .devices import map_tensors, tensors_in


class Splitter:
    """Takes at most `size` rows at once, and halves that for good whenever memory runs out."""

    def __init__(self, size: int = 2**31) -> None:
        self.size = size

    def run(self, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """`function(*inputs)`, whose tensors all have one row for each item."""
        count = len(tensors_in(inputs)[0])
        outputs: list[Tensor] = []
        done = 0
        while done < count:
            size = min(self.size, count - done)
            try:
                outputs.append(function(*map_tensors(itemgetter(slice(done, done + size)), inputs)))
                done += size
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self.size = (size + 1) // 2
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
