"""Pictures and masks as callers hand them over: files, PIL images, arrays, or lists of those."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, first_line
from .decoding import DECODER_ERRORS, Source, upright_size
from .pixels import to_unit
from .ranges import PLAIN, Ranges, Survey, band_ranges
from .reading import WHOLE, View, read_pixels

Given = Source | Sequence[Source] | Tensor | np.ndarray


def read_batch(
    sources: Given, shape: tuple[int, int, int], ranges: Ranges | None = None, name: str = "image", view: View = WHOLE
) -> Tensor:
    """Read pictures for a model of `shape` (C, H, W), as (B, C, H, W) in [-1, 1]; float64, so they return exactly.

    Files and PIL images are read as training reads them, in the model's `ranges` or else their own.
    Arrays are taken as the pipeline returns them: `np` channels last and `pt` channels first, floats in [0, 1]
    or uint8.
    """
    if isinstance(sources, Tensor | np.ndarray):
        x = as_unit_batch(sources)
        if x.shape[1:] != shape:
            raise InputError(f"{name} has shape {tuple(x.shape[1:])} (C, H, W), but the model takes {shape}")
        return x * 2 - 1
    if isinstance(sources, list | tuple):
        if not sources:
            raise InputError(f"{name} is an empty list")
        return torch.cat([read_batch(source, shape, ranges, name, view) for source in sources])
    try:
        return _read_file(sources, shape, ranges or {}, view) * 2 - 1  # type: ignore[arg-type]
    except Exception as error:  # each decoder fails in its own way
        raise InputError(f"cannot read the picture {sources}: {first_line(error)}") from error


def read_each(sources: Given, channels: int, ranges: Ranges | None = None, view: View = WHOLE) -> list[Tensor]:
    """Read pictures as `read_batch` does, but each at its own size, as (C, H, W) floats in [0, 1]."""
    if isinstance(sources, Tensor | np.ndarray):
        return list(as_unit_batch(sources).float())
    if isinstance(sources, list | tuple):
        return [picture for source in sources for picture in read_each(source, channels, ranges, view)]
    return [to_unit(read_batch(sources, (channels, *size_of(sources)), ranges, view=view))[0].float()]


def sizes_of(sources: Given | None) -> set[tuple[int, ...]]:
    """Return the heights and widths of pictures."""
    if isinstance(sources, list | tuple):
        return {size for source in sources for size in sizes_of(source)}
    if isinstance(sources, Tensor | np.ndarray):
        return {tuple(as_unit_batch(sources).shape[2:])}
    return set() if sources is None else {size_of(sources)}


def size_of(source: Any) -> tuple[int, int]:
    try:
        return upright_size(source)
    except DECODER_ERRORS as error:
        raise InputError(f"cannot read the picture {source}: {first_line(error)}") from error


def _read_file(source: Source, shape: tuple[int, int, int], ranges: Ranges, view: View) -> Tensor:
    if band_ranges(ranges):
        return as_unit_batch(read_pixels(source, shape[1:], shape[0], ranges=ranges) / 65535)
    survey = Survey()
    pixels = read_pixels(source, shape[1:], shape[0], survey=survey, view=view)
    own = survey.ranges()
    # An ordinary 8-bit picture is that even to a model of 0/1 masks.
    known = {} if own.get(PLAIN) == (0, 255) and ranges.get(PLAIN) == (0, 1) else ranges
    if own | known == {PLAIN: (0, 255)}:
        return as_unit_batch(pixels)
    return as_unit_batch(read_pixels(source, shape[1:], shape[0], deep=True, ranges=own | known, view=view) / 65535)


def read_masks(sources: Given, images: Any, size: tuple[int, int]) -> Tensor:
    """Read masks as (B, 1, H, W), true where they are white. Each has the model's size, or else its picture's."""
    if isinstance(sources, np.ndarray) and sources.ndim == 3 and sources.shape[1:] == size:
        sources = sources[..., None]
    is_array = isinstance(sources, Tensor | np.ndarray)
    allowed = {size} if is_array else {size, *sizes_of(images)}
    for height, width in sizes_of(sources) - allowed:
        expected = " or ".join(f"{h}x{w}" for h, w in sorted(allowed))
        raise InputError(f"mask_image is {height}x{width} (height x width), but must be {expected} to fit the image")
    return is_white(as_unit_batch(sources) if is_array else to_unit(read_batch(sources, (1, *size))))  # type: ignore[arg-type]


def is_white(masks: Tensor) -> Tensor:
    """Turn masks (..., C, H, W) in [0, 1] into one boolean channel. In uint8 that holds only 0 and 1, 1 is white."""
    white = 1 / 255 if masks.max() == 1 / 255 else 1
    return masks.mean(-3, keepdim=True) >= white / 2


def as_unit_batch(array: Tensor | np.ndarray) -> Tensor:
    """Return an `np` or `pt` picture, or batch of them, as float (B, C, H, W) in [0, 1]."""
    x = torch.tensor(np.atleast_3d(array).copy()).movedim(-1, -3) if isinstance(array, np.ndarray) else array.cpu()
    x = x.double() / 255 if x.dtype == torch.uint8 else x.double()
    if not 0 <= x.min() <= x.max() <= 1:
        raise InputError(f"arrays of pixels must lie in [0, 1] or be uint8; got {x.min():g} to {x.max():g}")
    return x.reshape(-1, *(1, 1, *x.shape)[-3:])
