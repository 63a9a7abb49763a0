"""The learning rate and the EMA's decay, as functions of the optimizer step (counted from 1)."""

import math
from dataclasses import dataclass

# Where `inverse_sqrt` starts to fall, unless warm-up is longer. It never looks at the run's length,
# so a run can be extended as it is.
INVERSE_SQRT_KNEE = 1000
DIFFUSERS_INV_GAMMA, DIFFUSERS_POWER = 1.0, 0.75


@dataclass(frozen=True)
class RateSchedule:
    peak: float
    shape: str
    warmup: int

    def at(self, step: int, progress: float) -> float:
        """`progress` is the share of the run's steps or minutes that is spent before this step."""
        if self.shape != "constant" and step <= self.warmup:
            return self.peak * step / self.warmup
        if self.shape.startswith("constant"):
            return self.peak
        if self.shape == "inverse_sqrt":
            return self.peak * min(1.0, math.sqrt(max(INVERSE_SQRT_KNEE, self.warmup) / step))
        warm = progress * self.warmup / max(1, step - 1)
        decayed = min(1.0, (progress - warm) / max(1e-12, 1 - warm))
        # As diffusers' script calls them, `polynomial` has power 1 and `cosine_with_restarts` one cycle.
        return self.peak * ((1 + math.cos(math.pi * decayed)) / 2 if self.shape.startswith("cosine") else 1 - decayed)


@dataclass(frozen=True)
class EmaSchedule:
    largest: float
    exponent: int | None  # of the power-function EMA (Karras et al. 2024); None for a constant decay
    inv_gamma: float | None = None
    power: float | None = None
    keeps_start: bool = False  # a pretrained start is worth its share; a random one is not

    def at(self, step: int) -> float:
        if self.inv_gamma is not None or self.power is not None:
            power = DIFFUSERS_POWER if self.power is None else self.power
            return min(self.largest, 1 - (1 + (step - 1) / (self.inv_gamma or DIFFUSERS_INV_GAMMA)) ** -power)
        if self.exponent is not None:
            return min(self.largest, (1 - 1 / step) ** (self.exponent + 1))
        if self.keeps_start or self.largest == 1:
            return self.largest
        # The constant decay's average with the start's share taken out, as in Adam's bias correction.
        return 1 - (1 - self.largest) / (1 - self.largest**step)
