"""How a rewritten network is to run."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Mode:
    dtype: torch.dtype
    dropout: bool = False
    packed: bool = False  # weights reordered once for oneDNN: CPU inference only
    pixels: int = 0  # batch x height x width of one call, which picks each convolution's form
