"""The variational bound in bits/dim (eq. 5), summed over every timestep or estimated from a few."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from .diffusion import Diffusion
from .errors import InputError
from .objectives import bound_term, prior_term
from .runtime.progress import progress_bar
from .runtime.seeds import Purpose, addressed_generator
from .samplers import Denoiser

TABLE_ROWS = 10
# The terms fall off roughly as a power of t, so the first are all evaluated and later strata grow geometrically.
EXACT_HEAD, GROWTH = 8, 1.3


@dataclass(frozen=True)
class Bound:
    """Means over the pictures, in bits/dim."""

    bpd: float
    standard_error: float | None  # of `bpd` as the mean of the data: pictures differ; None for one picture
    estimator_error: float  # the standard error from leaving timesteps out; 0 for the exact sum
    prior: float  # L_T
    rate: float  # L_T and every L_{t-1}
    decoder: float  # L_0
    terms: list[float]  # by timestep index, L_0 first; an estimate repeats each stratum's mean
    rate_distortion: list[dict[str, float]]  # table 4: reverse_steps, rate, rmse
    count: int
    evaluations: int  # for each picture
    exact: bool


class Estimator:
    """Splits the timesteps into strata, and for each picture draws two from each stratum that has several."""

    def __init__(self, diffusion: Diffusion, exact: bool, seed: int) -> None:
        total = len(diffusion)
        if total < 2:
            raise InputError("the bound needs a chain of at least 2 timesteps")
        self.diffusion, self.exact, self.seed = diffusion, exact, seed
        self.table = sorted({total * row // TABLE_ROWS for row in range(TABLE_ROWS)})
        alone = range(total) if exact else {*range(min(EXACT_HEAD, total)), *self.table, total - 1}
        edges = {edge for t in alone for edge in (t, t + 1)}
        for low, high in pairwise(sorted(edges)):
            if high - low > 1:
                pieces = max(1, round(math.log(high / low, GROWTH)))
                edges |= set(np.geomspace(low, high, pieces + 1).round().astype(int).tolist())
        self.strata = [range(low, high) for low, high in pairwise(sorted(edges))]
        self.evaluations = sum(min(2, len(stratum)) for stratum in self.strata)

    def measure(self, denoiser: Denoiser, x0: Tensor, numbers: Sequence[int], title: str = "") -> Tensor:
        """Return (B, 1 + strata, 3): the term at two draws, and the squared error of x̂_0. Row 0 holds the prior.

        A picture's draws follow from its number, whatever batch or process it is in. A `title` shows a bar.
        """
        rows = [prior_term(self.diffusion, x0)[:, None].expand(-1, 3)]
        for stratum in progress_bar(title, len(self.strata), iterable=self.strata, disable=not title):
            rows.append(self._measure_stratum(stratum, denoiser, x0, numbers))
        return torch.stack(rows, dim=1).cpu()

    def _measure_stratum(self, stratum: range, denoiser: Denoiser, x0: Tensor, numbers: Sequence[int]) -> Tensor:
        diffusion = self.diffusion
        generators = [addressed_generator(Purpose.BOUND, self.seed, number, stratum.start) for number in numbers]
        terms = []
        for _ in stratum[:2]:
            t = torch.cat([torch.randint(stratum.start, stratum.stop, (1,), generator=g) for g in generators])
            x_t = diffusion.q_sample(x0, t, randn_tensor(tuple(x0.shape), generators, x0.device, torch.float32))
            prediction = diffusion.clip(diffusion.predict(denoiser(x_t, t), x_t, t))
            terms.append(bound_term(diffusion, prediction, x0, x_t, t))
        return torch.stack([terms[0], terms[-1], (prediction.x0 - x0).square().flatten(1).mean(1)], dim=1)

    def summarise(self, measured: Tensor) -> Bound:
        count, widths = len(measured), torch.tensor([len(stratum) for stratum in self.strata])
        prior, (first, second, squared_error) = measured[:, 0, 0].double(), measured[:, 1:].double().unbind(2)
        means = (first + second) / 2
        totals = prior + (means * widths).sum(1)
        terms = means.mean(0).repeat_interleave(widths)
        rmse = (squared_error.mean(0).sqrt() * 127.5).repeat_interleave(widths)

        def rate_down_to(t: int) -> float:
            return float(prior.mean() + terms[max(t, 1) :].sum())

        return Bound(
            bpd=float(totals.mean()),
            standard_error=float(totals.std() / math.sqrt(count)) if count > 1 else None,
            estimator_error=float(((first - second) / 2 * widths).square().sum().sqrt() / count),
            prior=float(prior.mean()),
            rate=rate_down_to(0),
            decoder=float(terms[0]),
            terms=terms.tolist(),
            rate_distortion=[
                {"reverse_steps": len(terms) - t, "rate": rate_down_to(t), "rmse": float(rmse[t])} for t in self.table
            ],
            count=count,
            evaluations=self.evaluations,
            exact=self.exact,
        )
