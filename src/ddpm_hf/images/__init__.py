"""Pixels in and out."""

from .arguments import Given, read_batch, sizes_of
from .encoding import Encoding
from .pixels import from_pixels, grid, to_pil, to_pixels, to_unit

__all__ = ["Encoding", "Given", "from_pixels", "grid", "read_batch", "sizes_of", "to_pil", "to_pixels", "to_unit"]
