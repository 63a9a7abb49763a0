"""The faults of real small pictures: blur, noise and JPEG. An upscaler that has seen them does not sharpen them."""

import io

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from .pixels import from_pixels, to_pixels

MOST_BLUR = 0.6  # a radius, in pixels
MOST_NOISE = 4  # in grey levels
QUALITIES = (35, 95)
BLOCK = 16  # JPEG's, with its colours at half size


def degrade(x: Tensor, share: float, random: np.random.Generator) -> Tensor:
    """Degrade about a `share` of the grey or RGB pictures (B, C, H, W) in [-1, 1], which are on the host."""
    x, (height, width) = x.clone(), x.shape[2:]
    for number in np.flatnonzero(random.random(len(x)) < share):
        # A crop may begin anywhere in a block.
        top, left = random.integers(BLOCK, size=2).tolist()
        pixels = np.pad(to_pixels(x[number, None])[0].numpy(), ((top, BLOCK), (left, BLOCK), (0, 0)), "symmetric")
        blur, noise = (random.random(2) ** 2 * (MOST_BLUR, MOST_NOISE)).tolist()
        blurred = np.asarray(Image.fromarray(pixels.squeeze()).filter(ImageFilter.GaussianBlur(blur)))
        noisy = random.normal(blurred, noise).round().clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(file := io.BytesIO(), "JPEG", quality=int(random.integers(*QUALITIES)))
        saved = np.atleast_3d(np.array(Image.open(file)))[top : top + height, left : left + width]
        x[number] = from_pixels(torch.from_numpy(saved)[None])[0]
    return x
