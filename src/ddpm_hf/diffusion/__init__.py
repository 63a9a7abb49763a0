"""Every formula of the process. Equation numbers are those of arXiv 2006.11239.

Timesteps count from 0 as in diffusers, so index t is the paper's t + 1 and index -1 is the clean picture.
"""

from .process import Diffusion, Gaussian, Prediction, Timestep

__all__ = ["Diffusion", "Gaussian", "Prediction", "Timestep"]
