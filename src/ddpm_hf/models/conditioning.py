"""What a network is told beside x_t and t. It travels as one value, and only the network opens it."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..runtime.devices import map_tensors


class Conditioning(NamedTuple):
    """One row for each picture in every field that is not None."""

    labels: Tensor | None = None  # (B,): rows of the class embedding
    augmentation: Tensor | None = None  # (B, PARAMETERS): how a training picture was transformed
    image: Tensor | None = None  # (B, C, H, W) in [-1, 1]: the picture that the target is paired with

    def take(self, rows: slice | Tensor) -> Self:
        """For some of the pictures."""
        return map_tensors(lambda field: field[rows], self)

    def beside(self, x: Tensor) -> Tensor:
        """The network's input: x_t, and any paired picture as more channels."""
        return x if self.image is None else torch.cat([x, self.image], dim=1)

    def join(self, other: Self) -> Self:
        """For these pictures, and then `other`'s."""
        pairs: Any = zip(self, other)
        return type(self)(*(None if ours is None else torch.cat([ours, theirs]) for ours, theirs in pairs))


UNCONDITIONAL = Conditioning()
