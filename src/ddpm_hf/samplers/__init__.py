"""The one sampling loop, and the samplers that it runs."""

from .chains import ancestral, ddim, foreign
from .loop import Denoiser, Sampler, Step, final, run

__all__ = ["Denoiser", "Sampler", "Step", "ancestral", "ddim", "final", "foreign", "run"]
