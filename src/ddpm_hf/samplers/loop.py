"""The sampling loop. The pipeline, previews, figures, editing and tuning all consume it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..models.conditioning import UNCONDITIONAL, Conditioning
from ..models.guide import apply_guidance

Noise = Callable[[Tensor], Tensor]  # standard normal noise shaped like its argument


@dataclass(frozen=True)
class Denoiser:
    """A network with its conditioning: (x_t, t) to an output in the network's own terms."""

    network: Callable[[Tensor, Any, Conditioning], Tensor]
    conditioning: Conditioning = UNCONDITIONAL
    unguided: Conditioning | None = None  # what guidance steers away from
    guidance_scale: float = 1.0

    def __call__(self, x: Tensor, t: Any) -> Tensor:
        if self.unguided is None:
            return self.network(x, t, self.conditioning)
        # Classifier-free guidance (Ho and Salimans 2022).
        both = self.conditioning.join(self.unguided)
        if isinstance(t, Tensor) and t.numel() > 1:
            t = t.repeat(2)
        output, unguided = self.network(torch.cat([x, x]), t, both).chunk(2)
        return apply_guidance(output, unguided, self.guidance_scale, x.shape[1])


@dataclass
class Step:
    """The result of one network evaluation."""

    index: int
    t: Any  # where the network was evaluated
    x0: Tensor | None  # its estimate of the clean picture; not all of diffusers' schedulers give one
    x: Tensor  # the next state; a consumer may replace it


@dataclass(frozen=True)
class Sampler:
    """Timesteps, and an `advance(index, x, output)` that gives x̂_0 and the next state. Use each one once."""

    timesteps: Sequence[Any]
    advance: Callable[[int, Tensor, Tensor], tuple[Tensor | None, Tensor]]
    begin: Callable[[Tensor], Tensor] = lambda x: x
    scale_input: Callable[[Tensor, Any], Tensor] = lambda x, t: x


def run(denoiser: Denoiser, sampler: Sampler, x: Tensor) -> Iterator[Step]:
    """Sample from `x`, and yield a step for each network evaluation."""
    x = sampler.begin(x)
    for index, t in enumerate(sampler.timesteps):
        output = denoiser(sampler.scale_input(x, t), t)
        step = Step(index, t, *sampler.advance(index, x, output))
        yield step
        x = step.x


def final(steps: Iterable[Step]) -> Tensor:
    """Take all the steps, and return the last state."""
    return deque(steps, maxlen=1)[0].x
