"""Pixels in and out."""

from .arguments import Given, read_batch, read_each, read_masks, sizes_of
from .decoding import upright_size
from .encoding import Encoding
from .pixels import from_pixels, grid, to_pil, to_pixels, to_unit
from .reading import read_pixels

__all__ = [
    "Encoding",
    "Given",
    "from_pixels",
    "grid",
    "read_batch",
    "read_each",
    "read_masks",
    "read_pixels",
    "sizes_of",
    "to_pil",
    "to_pixels",
    "to_unit",
    "upright_size",
]
