"""Fitting the `fast` sampler to one model, from its own converged trajectories."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..diffusion import Diffusion
from ..runtime.progress import progress_bar
from .fast import RINGS, TERMS, Estimates, Plan, Spectrum, Terms, default_plan, fast, solver_plan, warped_timesteps
from .loop import Denoiser, Sampler, final, run

FIT_VERSION = 1  # raise it when stored fits would mean something else
DEFAULT_STEP_COUNTS = (4, 5, 6, 8, 10, 12, 15, 20)
DEFAULT_PICTURES = 64
REFERENCE_STEPS = 80  # four times the largest default count, so its own error is negligible
# Grids to try, as `warped_timesteps`' (last_sigma x count, power, centre).
GRIDS = ((1.0, 0.55, 1.7), (0.8, 0.38, 1.0))
REWEIGHTINGS = 3  # rounds of iteratively reweighted least squares
RIDGE = 1e-6  # of the diagonal: just enough to solve for terms that repeat


@dataclass(frozen=True)
class Fit:
    """A fitted plan, with its error and that of the default plan."""

    plan: Plan
    error: float  # on noise that it was not fitted to, in grey levels
    error_before: float


def evaluations_to_tune(counts: Sequence[int], pictures: int) -> int:
    """Count the network evaluations that `tune` takes, one picture at a time."""
    return pictures * (REFERENCE_STEPS + (len(GRIDS) + 1) * sum(counts))


def signature(weights_fingerprint: str, diffusion: Diffusion, shape: Sequence[int]) -> str:
    """Hash everything that a fit depends on."""
    described = f"{FIT_VERSION} {weights_fingerprint} {diffusion.prediction_type} {tuple(shape)}"
    return xxhash.xxh3_128_hexdigest(described.encode() + diffusion.betas.float().numpy().tobytes())


def grey_level_error(a: Tensor, b: Tensor) -> float:
    """Return the RMS difference of pictures in [-1, 1], on a scale of 0 to 255."""
    return float((a.clamp(-1, 1) - b.clamp(-1, 1)).square().mean().sqrt() * 127.5)


class Reference:
    """Trajectories of the ODE, solved in many steps. They are kept on the host, since they may outgrow a GPU."""

    def __init__(self, denoiser: Denoiser, diffusion: Diffusion, noise: Tensor, steps: int = REFERENCE_STEPS) -> None:
        self.diffusion = diffusion
        self.timesteps = warped_timesteps(diffusion, steps, len(diffusion) - 1, 0.0, 0.4)
        sampler = fast(diffusion, solver_plan(diffusion, self.timesteps))
        self.noise = noise
        self.states = [noise.cpu(), *(step.x.cpu() for step in run(denoiser, sampler, noise))]

    def at(self, t: int) -> Tensor:
        """Return the state at any timestep, by a cubic in log-SNR through the four nearest."""
        if t < 0:
            return self.states[-1].to(self.noise.device)
        first = max(0, min(sum(known > t for known in self.timesteps) - 2, len(self.timesteps) - 4))
        offsets = (self.diffusion.snr(torch.tensor(self.timesteps[first : first + 4])) / self.diffusion.snr(t)).log()
        weights = np.linalg.inv(np.vander(offsets.numpy(), increasing=True))[0]
        terms = [weight * state for weight, state in zip(weights.tolist(), self.states[first:])]
        return torch.stack(terms).sum(0).to(self.noise.device)


def tune(
    denoiser: Denoiser, diffusion: Diffusion, noise: Tensor, counts: Sequence[int], quiet: bool = False
) -> dict[int, Fit]:
    """Return the fits that beat the default plan. Half of `noise` is fitted to, and the other half judges."""
    half, fits = len(noise) // 2, {}
    noise = noise * denoiser.temperature
    with progress_bar("Tuning", evaluations_to_tune(counts, 1), disable=quiet) as progress:

        def counted(*inputs: Any) -> Tensor:
            progress.update()
            return denoiser.network(*inputs)

        tracked = Denoiser(counted, denoiser.conditioning)
        reference = Reference(tracked, diffusion, noise)
        truth = reference.at(-1)[half:]
        judge = Denoiser(counted, denoiser.conditioning.take(slice(half, None)))
        for count in counts:
            default = default_plan(diffusion, count, len(diffusion) - 1)
            before = grey_level_error(final(run(judge, fast(diffusion, default), noise[half:])), truth)
            candidates = []
            for reach, *warp in GRIDS:
                timesteps = warped_timesteps(diffusion, count, len(diffusion) - 1, reach / count, *warp)
                plan, pictures = _fit(tracked, reference, timesteps, half)
                candidates.append(Fit(plan, grey_level_error(pictures[half:], truth), before))
            if better := [fit for fit in candidates if fit.error < before]:
                fits[count] = min(better, key=lambda fit: fit.error)
    return fits


def _fit(denoiser: Denoiser, reference: Reference, timesteps: list[int], fitted: int) -> tuple[Plan, Tensor]:
    """Sample, choosing each step's mix on the way so that the first `fitted` pictures land on the reference."""
    diffusion, noise = reference.diffusion, reference.noise
    spectrum, terms, rows = Spectrum(noise), Terms(), []
    estimate = Estimates(diffusion)
    prior = solver_plan(diffusion, timesteps).weights

    def advance(index: int, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        x0 = estimate(output, x, timesteps[index])
        spectra = terms.add(spectrum.of(x), spectrum.of(x0))
        target = spectrum.of(reference.at([*timesteps, -1][index + 1]))
        columns = torch.stack([*spectra, target], dim=-1)[:fitted].cpu()
        rows.append(_least_squares(columns, spectrum.band.cpu(), prior[index, :, 0].double()))
        return x0, spectrum.mix(spectra, rows[-1])

    pictures = final(run(denoiser, Sampler(timesteps, advance), noise))
    return Plan(timesteps, torch.stack(rows)), pictures


def _least_squares(columns: Tensor, band: Tensor, prior: Tensor) -> Tensor:
    """Return weights (TERMS, bands) that mix the first columns of (B, C, H, W, TERMS + 1) into the last.

    A few trajectories pass near a fork and end far off whatever the mix, so pictures are reweighted
    towards a least sum of errors and not of squares.
    """
    grams = []
    for number in range(2 * RINGS):
        values = columns[:, band == number].to(torch.complex128)
        grams.append((values.mH @ values).real)
    gram = torch.stack(grams)  # (bands, B, TERMS + 1, TERMS + 1)
    importance = torch.ones(len(columns), dtype=torch.float64)
    for _ in range(REWEIGHTINGS):
        pooled = torch.einsum("nbij,b->nij", gram, importance / importance.mean())
        normal, moment = pooled[:, :TERMS, :TERMS], pooled[:, :TERMS, TERMS]
        # Early terms repeat and some bands are empty; what the data leaves open stays as the solver has it.
        ridge = torch.diag_embed(RIDGE * normal.diagonal(dim1=1, dim2=2) + 1e-12)
        weights = prior + torch.linalg.solve(normal + ridge, moment - normal @ prior)
        residual = torch.cat([weights, -torch.ones(len(weights), 1)], dim=1)
        importance = torch.einsum("ni,nbij,nj->b", residual, gram, residual).clamp(min=1e-12).rsqrt()
    return weights.T.float().contiguous()
