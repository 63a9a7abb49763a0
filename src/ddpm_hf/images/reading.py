"""Reads a picture as a viewer shows it, and resizes it."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageCms, ImageOps

from ..config.options import LUMA
from ..errors import InputError
from .decoding import MAX_PIXELS, Page, Raster, Source, decode, orientation_of
from .ranges import BAND, PLAIN, Ranges, Survey, band_ranges, range_of

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


# A class id times these, modulo 256, is its colour. They put every two ids far apart, and small ids furthest.
ID_COLOURS = (197, 185, 96)
SHAPE_TOLERANCE = 0.02


@dataclass(frozen=True)
class View:
    """Which part of a paired picture is read, and how."""

    half: str | None = None  # "left" or "right"
    window: int | None = None  # keep the middle at its own scale, up to this side, in place of resizing
    step: int = 1  # that the window's corner and sides are multiples of
    map: str | None = None  # "ids" or "colours" of classes, which must not be blended
    like: tuple[int, int] | None = None  # the height and width that it has if it fits its partner


WHOLE = View()
Fit = Callable[[Image.Image], Image.Image]


def read_pixels(
    source: Source,
    size: tuple[int, int],
    channels: int,
    max_aspect: float = 1.0,
    deep: bool = False,
    ranges: Ranges | None = None,
    survey: Survey | None = None,
    page: Page | None = None,
    view: View = WHOLE,
) -> np.ndarray:
    """Read a picture as (height, width, channels): resized with antialiasing to cover `size`, then centre-cropped.

    The longer side keeps up to `max_aspect` times its share, for random crops. The type is uint8, or uint16
    for bands and if `deep`. `ranges` says which stored values are black and white,
    and `survey` is told which were seen.
    """
    bands = len(band_ranges(ranges))
    stored = decode(source, page, MAX_PIXELS if view.window else 4 * max(size) * (2 if view.half else 1), bands > 0)
    if view.map == "ids":
        ids = np.atleast_3d(stored.values if isinstance(stored, Raster) else np.asarray(stored))[..., :1]
        stored = Image.fromarray(ids.astype(np.uint8) * np.array(ID_COLOURS, np.uint8))
    orientation = stored.orientation if isinstance(stored, Raster) else orientation_of(stored)
    fit = partial(_fitted, orientation=orientation, size=size, max_aspect=max_aspect, view=view)
    if survey is not None:
        _survey(stored, survey)
    if ranges and bands:
        return _band_pixels(stored, fit, ranges)
    if isinstance(stored, Raster):
        levels, profile = _levels(stored, ranges), stored.profile
        image = Image.fromarray((levels[..., 0] if levels.shape[2] == 1 else levels).round().astype(np.uint8))
        if deep:
            return _deep_pixels(levels, image, stored, channels, fit)
    else:
        image, profile = _stretched(stored, ranges), stored.info.get("icc_profile")
    image = _in_srgb(image, profile)
    if channels == 4:
        image = image.convert("RGBA")
    elif image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image = fit(image)
    pixels = np.atleast_3d(np.asarray(image if image.mode == MODES[channels] else image.convert(MODES[channels])))
    if channels == 4:
        pixels = pixels * (pixels[..., 3:] > 0)  # what no one can see is not learnt
    return pixels * np.uint16(257) if deep else pixels


def _survey(stored: Image.Image | Raster, survey: Survey) -> None:
    if isinstance(stored, Raster):
        planes = np.moveaxis(stored.values, 2, 0)
        extremes = [(float(plane.min()), float(plane.max())) for plane in planes]
        if not np.isfinite(extremes).all():
            raise InputError("it holds values that are not finite (NaN or inf)")
        for band, (low, high) in enumerate(extremes):
            survey.add(stored.kind, low, high)
            survey.add(f"{BAND}{band}", low, high)
    elif survey.seen.get(PLAIN, (0, 0))[1] <= 1:  # all that matters of 8 bits is whether they are a 0/1 mask
        survey.add(PLAIN, 0, float(np.asarray(stored).max()) if stored.mode in ("L", "RGB") else 255)


def _stretched(image: Image.Image, ranges: Ranges | None) -> Image.Image:
    """Convert to mode L, RGB, RGBA or CMYK, and spread the picture's range over 0..255."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    low, high = range_of(PLAIN, ranges)
    if (low, high) == (0, 255):
        return image
    table = ((np.arange(256) - low) * (255 / (high - low))).clip(0, 255).round().astype(int).tolist()
    return image.point([level for band in image.getbands() for level in (range(256) if band == "A" else table)])


def _levels(raster: Raster, ranges: Ranges | None) -> np.ndarray:
    """Scale the stored values to floats on 0..255, with alpha last if there is any."""
    low, high = range_of(raster.kind, ranges)
    levels = np.subtract(raster.values, low, dtype=np.result_type(raster.values.dtype, np.float32))
    levels *= 255 / (high - low)
    levels = levels.astype(np.float32, copy=False)
    if raster.premultiplied and raster.alpha is not None:
        levels /= raster.alpha.clip(min=1e-6)
    if raster.white_is_zero:
        np.subtract(255, levels, out=levels)
    levels.clip(0, 255, out=levels)
    if raster.alpha is None:
        return levels
    return np.dstack([np.broadcast_to(levels, (*levels.shape[:2], 3)), raster.alpha * 255])


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert to sRGB, in mode L, RGB or RGBA. A profile that is broken or does not fit is ignored, as viewers do."""
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):
            theirs, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            is_grey = theirs.profile.xcolor_space.strip() == "GRAY"
            if is_grey and image.mode in ("L", "RGBA"):
                ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
                exact = ImageCms.profileToProfile(ramp, theirs, srgb, outputMode="RGB", flags=ImageCms.Flags.NOOPTIMIZE)
                table = list((exact or ramp).convert("L").tobytes())
                return image.point(table if image.mode == "L" else [*table * 3, *range(256)])
            mode = "RGBA" if image.mode == "RGBA" else "RGB"
            image = ImageCms.profileToProfile(image, theirs, srgb, outputMode=mode) or image
    return image.convert("RGB") if image.mode == "CMYK" else image


def _fitted(image: Image.Image, orientation: int, size: tuple[int, int], max_aspect: float, view: View) -> Image.Image:
    resampling = Image.Resampling.NEAREST if view.map else Image.Resampling.BICUBIC
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    if view.half:
        left = image.width - image.width // 2 if view.half == "right" else 0
        image = image.crop((left, 0, left + image.width // 2, image.height))
    if view.like:
        rounding = sum(1 / side for side in (min(image.size), min(view.like)))
        if abs(image.width * view.like[0] / (image.height * view.like[1]) - 1) > SHAPE_TOLERANCE + rounding:
            raise InputError(
                f"its shape is {image.height}:{image.width}, but its partner's is {view.like[0]}:{view.like[1]}, so "
                "they cannot be aligned. Resize or crop one side so that both show the same"
            )
        image = image.resize(view.like[::-1], resampling) if view.window else image
    if view.window and image.height >= size[0] and image.width >= size[1]:
        steps = np.array(image.size) // view.step
        kept = np.minimum(steps, np.maximum(view.window, size[::-1]) // view.step)
        corner = (steps - kept) // 2
        return image.crop(tuple((np.concatenate([corner, corner + kept]) * view.step).tolist()))
    scale = max(size[0] / image.height, size[1] / image.width)
    covering = round(image.height * scale), round(image.width * scale)
    height, width = (min(max(side, whole), int(side * max_aspect)) for side, whole in zip(size, covering))
    return image if image.size == (width, height) else ImageOps.fit(image, (width, height), resampling)


def _deep_pixels(levels: np.ndarray, rounded: Image.Image, raster: Raster, channels: int, fit: Fit) -> np.ndarray:
    """Do the steps of `read_pixels` in floats. A profile's correction is taken from the 8-bit picture `rounded`."""
    if raster.profile:
        levels = levels + np.atleast_3d(np.asarray(_in_srgb(rounded, raster.profile), np.float32) - np.asarray(rounded))
    alpha = np.ones_like(levels[..., :1]) if raster.alpha is None else raster.alpha
    colours = levels[..., :3] * alpha + (0 if channels == 4 else 255 * (1 - alpha))
    if channels == 1 and colours.shape[2] == 3:
        colours = colours @ np.array(LUMA, np.float32)[:, None]

    pixels = _fit_planes(colours, fit)
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], min(channels, 3)))
    if channels == 4:
        alpha = _fit_planes(alpha, fit).clip(0, 1)
        pixels = np.dstack([np.where(alpha > 0, pixels / alpha.clip(min=1e-6), 0), alpha * 255])
    return (pixels.clip(0, 255) * 257.0).round().astype(np.uint16)


def _band_pixels(stored: Image.Image | Raster, fit: Fit, ranges: Ranges) -> np.ndarray:
    """Do the work of `read_pixels` for bands of data, each in its own range. They have no colours and no alpha."""
    values = stored.values if isinstance(stored, Raster) else np.atleast_3d(np.asarray(stored))
    low, high = np.transpose(band_ranges(ranges))
    if values.shape[2] != len(low):
        raise InputError(f"it has {values.shape[2]} channels, but {len(low)} bands are needed")
    unit = _fit_planes(((values - low) / (high - low)).clip(0, 1), fit)
    return (unit.clip(0, 1) * 65535).round().astype(np.uint16)


def _fit_planes(values: np.ndarray, fit: Fit) -> np.ndarray:
    planes = np.moveaxis(values.astype(np.float32), 2, 0)
    return np.dstack([np.asarray(fit(Image.fromarray(plane))) for plane in planes])
