"""The one sampling loop, and the samplers that need no plan: the paper's chain, DDIM, diffusers' own and RePaint."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..diffusion import Diffusion
from ..diffusion.process import per_picture
from ..models.conditioning import UNCONDITIONAL, Conditioning
from ..models.guide import apply_guidance

Noise = Callable[[Tensor], Tensor]  # standard normal noise shaped like its argument
JUMPS = 25  # as in RePaint's 250 steps with a jump length of 10


@dataclass(frozen=True)
class Denoiser:
    """A network with its conditioning: (x_t, t) to an output in the network's own terms."""

    network: Callable[[Tensor, Any, Conditioning], Tensor]
    conditioning: Conditioning = UNCONDITIONAL
    unguided: Conditioning | None = None  # what guidance steers away from
    guidance_scale: float = 1.0
    temperature: float = 1.0  # multiplies the noise that a chain starts from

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
    x = sampler.begin(x * denoiser.temperature)
    for index, t in enumerate(sampler.timesteps):
        output = denoiser(sampler.scale_input(x, t), t)
        step = Step(index, t, *sampler.advance(index, x, output))
        yield step
        x = step.x


def final(steps: Iterable[Step]) -> Tensor:
    """Take all the steps, and return the last state."""
    return deque(steps, maxlen=1)[0].x


def ancestral(diffusion: Diffusion, timesteps: Sequence[int], noise: Noise) -> Sampler:
    """Return the sampler of algorithm 2 in the paper."""
    following = [*timesteps[1:], -1]

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        t, t_prev = timesteps[index], following[index]
        prediction = diffusion.clip(diffusion.predict(output, x, t))
        z = noise(x) if t_prev >= 0 else torch.zeros_like(x)
        return prediction.x0, diffusion.p_sample(prediction, x, t, t_prev, z)

    return Sampler(timesteps, advance)


def ddim(diffusion: Diffusion, timesteps: Sequence[int]) -> Sampler:
    """Return DDIM (Song et al. 2021) with η = 0. As in diffusers, x̂_0 is clipped and the direction is not."""
    following = [*timesteps[1:], -1]

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        t, t_prev = timesteps[index], following[index]
        prediction = diffusion.predict(output, x, t)
        clipped = diffusion.clip(prediction).x0
        correction = per_picture(diffusion.scales(t_prev)[0], x) * (clipped - prediction.x0)
        return clipped, diffusion.ddim_step(prediction.x0, x, t, t_prev) + correction

    return Sampler(timesteps, advance)


def foreign(scheduler: Any, count: int, generator: Any) -> Sampler:
    """Return a sampler that uses any diffusers scheduler as it is."""
    scheduler.set_timesteps(count)
    extra = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor | None, Tensor]:
        result = scheduler.step(output, scheduler.timesteps[index], x, **extra)
        return getattr(result, "pred_original_sample", None), result.prev_sample

    return Sampler(scheduler.timesteps, advance, lambda x: x * scheduler.init_noise_sigma, scheduler.scale_model_input)


def repaint(diffusion: Diffusion, chain: Sampler, known: Tensor, mask: Tensor, resamples: int, noise: Noise) -> Sampler:
    """Run a memoryless `chain` where `mask` is true and keep `known` elsewhere (RePaint, Lugmayr et al. 2022).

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
