"""Pictures that Pillow cannot hold as they are: deep, float and array data."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from ..runtime.choices import CHANNEL_COUNTS
from .ranges import PLAIN

MAX_PIXELS = 178_000_000  # just under the size at which Pillow itself refuses


@dataclass(frozen=True)
class Raster:
    values: np.ndarray  # (H, W, 1 or 3), as stored
    kind: str  # see `ranges`
    alpha: np.ndarray | None = None  # (H, W, 1), in [0, 1]
    white_is_zero: bool = False
    premultiplied: bool = False
    orientation: int = 1  # EXIF's
    profile: bytes | None = None


def check_area(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels")


def too_many_bands(count: int) -> InputError:
    return InputError(f"it has {count} bands, but a picture has 1 (grey) or 3 (colour), and may have alpha")


def kind_of(dtype: np.dtype, bits: int | None = None) -> str:
    if dtype.kind not in "buif":
        raise InputError(f"it holds values of type {dtype}, which are no pixels")
    if dtype.kind == "f":
        return "float"
    bits = bits or (1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return f"uint{bits}" if dtype.kind in "bu" and bits < 16 else "integer"


def split_alpha(values: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray | None]:
    """The last of two or four channels, over what its kind calls opaque."""
    if values.shape[2] not in (2, 4):
        return values, None
    alpha = values[..., -1:].astype(np.float32)
    opaque = {"float": 1, PLAIN: 255}.get(kind) or (65535 if kind == "integer" else 2 ** int(kind[4:]) - 1)
    if values.dtype != np.uint16 and kind in ("float", "integer") and 1 < alpha.max() <= 255:
        opaque = 255  # 8-bit pictures in a wider array
    return values[..., :-1], (alpha / opaque).clip(0, 1)


def channels_last(array: np.ndarray) -> np.ndarray:
    """One picture, (H, W), (H, W, C) or (C, H, W), as (H, W, C)."""
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"an array of shape {array.shape} is no picture")
    if array.ndim == 2:
        return array[..., None]
    if array.shape[2] in CHANNEL_COUNTS:
        return array
    if array.shape[0] in CHANNEL_COUNTS:
        return np.moveaxis(array, 0, 2)
    raise too_many_bands(min(array.shape[0], array.shape[2]))


def from_array(array: np.ndarray) -> Raster:
    values, kind = channels_last(array), kind_of(array.dtype)
    check_area(*values.shape[:2])
    values, alpha = split_alpha(values, kind)
    return Raster(values, kind, alpha)
