"""How a rewritten network is to run."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mode:
    dtype: torch.dtype
    dropout: bool = False
    size: tuple[int, int, int] | None = None  # batch, height and width, if weights are packed for that size
    training: bool = False
    fused: bool = False  # on our Triton kernels

    @property
    def packed(self) -> bool:
        """Whether weights are reordered once for oneDNN."""
        return self.size is not None

    def cast(self, kernel: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return kernel.to(self.dtype, memory_format=torch.channels_last), None if bias is None else bias.to(self.dtype)

    def halved(self, times: int) -> "Mode":
        return replace(self, size=self.size and (self.size[0], self.size[1] >> times, self.size[2] >> times))
