"""Inpainting with any model: RePaint (Lugmayr et al. 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..diffusion import Diffusion
from .loop import Sampler
from .request import Noise

JUMPS = 25  # as in the paper's 250 steps with a jump length of 10


def repaint(diffusion: Diffusion, chain: Sampler, known: Tensor, mask: Tensor, resamples: int, noise: Noise) -> Sampler:
    """Run a memoryless `chain` where `mask` is true and keep `known` elsewhere.

    Each stretch of the chain is walked `resamples` times, noised back to its start in between, so that
    the new pixels come to agree with the known ones.
    """
    levels: Sequence[int] = [*chain.timesteps, -1]
    count = len(chain.timesteps)
    stretch = max(1, count // JUMPS)
    order = [
        index
        for start in range(0, count, stretch)
        for _ in range(resamples)
        for index in range(start, min(start + stretch, count))
    ]

    def advance(position: int, x: Tensor, output: Tensor) -> tuple[Tensor | None, Tensor]:
        index = order[position]
        x0, x = chain.advance(index, x, output)
        x = torch.where(mask, x, diffusion.q_sample(known, levels[index + 1], noise(x)))
        if position + 1 < len(order) and order[position + 1] <= index:
            x = diffusion.q_sample(x, levels[order[position + 1]], noise(x), t_from=levels[index + 1])
        return x0, x

    return Sampler([levels[index] for index in order], advance)
