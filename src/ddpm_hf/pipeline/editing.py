"""Starting from a picture: image-to-image and inpainting."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError, check_range
from ..images import Given, read_batch, read_masks
from ..samplers import Noise, Sampler
from ..samplers.repaint import repaint

if TYPE_CHECKING:
    from .pipeline import DDPMPipeline

DEFAULT_STRENGTH = 0.5


@dataclass(frozen=True)
class Edit:
    pictures: Tensor  # (B, C, H, W) in [-1, 1], in float64 on the host, so that kept pixels return exactly
    mask: Tensor | None  # (B, 1, H, W), true where they are repainted
    strength: float

    @classmethod
    def read(cls, pipe: "DDPMPipeline", image: Given | None, mask: Given | None, strength: float | None) -> Self | None:
        if image is None:
            if mask is not None or strength is not None:
                raise InputError("mask_image and strength need an image to work on")
            return None
        if strength is None:
            strength = DEFAULT_STRENGTH if mask is None else 1.0
        check_range("strength", strength, 0, 1)
        pictures = read_batch(image, pipe.picture_shape, pipe.encoding.ranges)
        masks = None if mask is None else read_masks(mask, image, pipe.picture_shape[1:])
        return cls(pictures, masks, strength)

    def apply(
        self, pipe: "DDPMPipeline", sampler: Sampler, x: Tensor, resamples: int, noise: Noise
    ) -> tuple[Sampler, Tensor]:
        """The sampler and the first state, in place of those for a new picture."""
        clean = pipe.encode(self.pictures)
        if self.strength < 1:
            x = pipe.diffusion.q_sample(clean, sampler.timesteps[0], x)
        if self.mask is not None:
            mask = F.adaptive_max_pool2d(self.mask.float(), x.shape[2:]).bool()  # a latent that is touched is redrawn
            sampler = repaint(pipe.diffusion, sampler, clean, mask.to(x.device), resamples, noise)
        return sampler, x

    def restore_kept(self, pictures: Tensor) -> Tensor:
        return pictures if self.mask is None else torch.where(self.mask, pictures.cpu(), self.pictures)
