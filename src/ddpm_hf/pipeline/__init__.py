"""The diffusers face of sampling: `DDPMPipeline`, loading it, and the pictures that it draws."""
