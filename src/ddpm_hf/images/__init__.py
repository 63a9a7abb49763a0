"""Pixels in and out."""

from .arguments import Given, read_batch, read_masks
from .pixels import from_pixels, grid, to_pil, to_pixels, to_unit
from .reading import open_picture, read_pixels, upright_size

__all__ = [
    "Given",
    "from_pixels",
    "grid",
    "open_picture",
    "read_batch",
    "read_masks",
    "read_pixels",
    "to_pil",
    "to_pixels",
    "to_unit",
    "upright_size",
]
