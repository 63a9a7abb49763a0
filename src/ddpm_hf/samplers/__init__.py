"""The one sampling loop, and the samplers that it runs."""

from .chains import ancestral, ddim, foreign, repaint
from .loop import Denoiser, Noise, Sampler, Step, final, run

__all__ = ["Denoiser", "Noise", "Sampler", "Step", "ancestral", "ddim", "final", "foreign", "repaint", "run"]
