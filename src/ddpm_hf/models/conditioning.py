"""What a network is told beside x_t and t. It travels as one value, and only the network opens it."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..runtime.devices import map_tensors


class Conditioning(NamedTuple):
    """One row for each picture in every field that is not None."""

    labels: Tensor | None = None  # (B,): rows of the class embedding
    augmentation: Tensor | None = None  # (B, PARAMETERS): how a training picture was transformed

    def take(self, rows: slice | Tensor) -> Self:
        """For some of the pictures."""
        return map_tensors(lambda field: field[rows], self)

    def join(self, other: Self) -> Self:
        """For these pictures, and then `other`'s."""
        pairs: Any = zip(self, other)
        return type(self)(*(None if ours is None else torch.cat([ours, theirs]) for ours, theirs in pairs))


UNCONDITIONAL = Conditioning()
