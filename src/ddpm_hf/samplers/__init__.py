"""The one sampling loop, and the samplers that it runs."""

from .loop import Denoiser, Noise, Sampler, Step, ancestral, ddim, final, foreign, repaint, run

__all__ = ["Denoiser", "Noise", "Sampler", "Step", "ancestral", "ddim", "final", "foreign", "repaint", "run"]
