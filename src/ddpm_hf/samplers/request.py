"""From a sampler's name to the sampler. The names are in `runtime.choices.SAMPLERS`."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..config.options import SAMPLERS
from ..diffusion import Diffusion
from ..errors import check_choice
from .loop import Sampler

Noise = Callable[[Tensor], Tensor]  # standard normal noise shaped like its argument


@dataclass(frozen=True)
class Request:
    """A chain from timestep `start` to the clean picture."""

    diffusion: Diffusion
    start: int
    timesteps: list[int]  # evenly spaced; a sampler may take as many others
    noise: Noise
    memoryless: bool = False  # the state may be changed between steps, or the steps be repeated
    find_fit: Callable[[], dict[str, Any] | None] = lambda: None  # what `tune` stored for this very job


def build(name: str, request: Request) -> Sampler:
    check_choice("sampler", name, SAMPLERS)
    return pkgutil.resolve_name(f"{__package__}.{SAMPLERS[name].builder}")(request)
