"""The diffusers face of sampling."""

from .pipeline import DDPMPipeline

__all__ = ["DDPMPipeline"]
