"""Whether samples repeat training pictures.

A sample is a copy if its nearest training picture is under half as far as the next. Real pictures come that near one
another by chance, often so in plain or repetitive data, so a model is accused only beyond what they do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.rows import evenly_spaced

COPY_RATIO = 0.5
TOLERATED_SHARE = 0.01
# A model on its way to copying shows it first here, and a few samples say more of a larger share.
NEAR_RATIO = 0.6
TOLERATED_NEAR_SHARE = 0.04
STANDARD_ERRORS = 3

MAX_SIDE = 32  # pictures are compared at about this size
# Pictures this close, as a share of the distance between two random ones, are one picture saved twice.
SAME_PICTURE = 0.08
LEAST_DIFFERENCE = 2 / 127.5
PROBES = 256
VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Copying:
    share: float  # of the samples that are copies
    chance: float  # the same for real pictures that are held out
    samples: int
    is_copying: bool


class CopyDetector:
    """Compares with `read(indices)`, which gives (B, C, H, W) on the host, and with `mirrors` their mirror images.

    `held_out` has real pictures that are not among them. Training pictures stand in for more, each left out in turn.
    """

    def __init__(
        self,
        read: Callable[[np.ndarray], Tensor],
        indices: np.ndarray,
        held_out: Tensor | None = None,
        mirrors: bool = False,
        max_side: int = MAX_SIDE,
    ) -> None:
        self.read = read
        self.indices = indices
        self.mirrors = mirrors
        self.max_side = max_side
        self.batch_size = max(1, VALUES_AT_ONCE // read(indices[:1]).numel())
        chosen = indices[evenly_spaced(len(indices), PROBES)]
        probes = [self.shrunk(read(batch)) for batch in self._batches(chosen)]
        if held_out is not None and len(held_out):
            probes.append(self.shrunk(held_out))
        self.probes = torch.cat(probes)
        typical = float(self.probes.var(0, correction=0).mean().mul(2).sqrt())
        self.same = max(LEAST_DIFFERENCE, SAME_PICTURE * typical)

    def is_copy(self, x: Tensor) -> Tensor:
        """(B,) for samples (B, C, H, W). It errs on the side of caution."""
        return self.ratios(x) < NEAR_RATIO

    def measure(self, x: Tensor) -> Copying:
        ratios = self.ratios(x)
        is_copying = self._exceeds(ratios, COPY_RATIO, TOLERATED_SHARE)
        is_copying |= self._exceeds(ratios, NEAR_RATIO, TOLERATED_NEAR_SHARE)
        return Copying(_share(ratios, COPY_RATIO), _share(self._real_ratios, COPY_RATIO), len(x), is_copying)

    def ratios(self, x: Tensor) -> Tensor:
        """(B,): the distance to the nearest training picture over that to the next; 1 where there can be no copy."""
        return self._ratios(self.shrunk(x), leave_out=False)

    @cached_property
    def _real_ratios(self) -> Tensor:
        return self._ratios(self.probes, leave_out=True)

    def _exceeds(self, ratios: Tensor, limit: float, tolerated: float) -> bool:
        chance = _share(self._real_ratios, limit)
        error = math.sqrt(chance * (1 - chance) * (1 / len(ratios) + 1 / len(self.probes)))
        return _share(ratios, limit) > chance + max(tolerated, STANDARD_ERRORS * error)

    def _ratios(self, queries: Tensor, leave_out: bool) -> Tensor:
        first, contrast = self._nearest(queries, torch.full((len(queries),), self.same if leave_out else -1.0))
        # Any number of pictures may be the nearest one saved again, so the next is sought beyond them all.
        second, _ = self._nearest(queries, first + self.same)
        # With no other picture to go by, one with as much contrast would be about this far.
        second = torch.where(second.isfinite(), second, math.sqrt(2) * contrast)
        is_distinctive = (contrast > self.same) & (second > 2 * self.same) & first.isfinite()
        return torch.where(is_distinctive, first / second, 1.0)

    def _nearest(self, queries: Tensor, beyond: Tensor) -> tuple[Tensor, Tensor]:
        """For each query, the root mean square distance to the nearest picture `beyond` a limit, and its contrast."""
        least = torch.full_like(beyond, math.inf)
        contrast = torch.zeros_like(beyond)
        for batch in self._batches(self.indices):
            x = self.shrunk(self.read(batch))
            x = torch.cat([x, x.flip(3)]) if self.mirrors else x
            distances = torch.cdist(queries.flatten(1), x.flatten(1)) / math.sqrt(x[0].numel())
            found, rows = distances.masked_fill_(distances <= beyond[:, None], math.inf).min(1)
            contrast = torch.where(found < least, x[rows].var((2, 3), correction=0).mean(1).sqrt(), contrast)
            least = least.minimum(found)
        return least, contrast

    def _batches(self, indices: np.ndarray) -> list[np.ndarray]:
        return np.split(indices, range(self.batch_size, len(indices), self.batch_size))

    def shrunk(self, x: Tensor) -> Tensor:
        """As they are compared. Shrinking them again changes nothing."""
        factor = math.isqrt(x[0, 0].numel()) // self.max_side
        return F.avg_pool2d(x.float().cpu(), max(1, min(factor, *x.shape[2:])))


def _share(ratios: Tensor, limit: float) -> float:
    return float((ratios < limit).double().mean())
