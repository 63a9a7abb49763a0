"""The one sampling loop, and the samplers that it runs."""

from .chains import ancestral, ddim, foreign
from .loop import Denoiser, Sampler, Step, final, run
from .request import Noise, Request, build

__all__ = ["Denoiser", "Noise", "Request", "Sampler", "Step", "ancestral", "build", "ddim", "final", "foreign", "run"]
