"""Reading a picture as a viewer shows it, and sizing it."""

import io
import os
import warnings
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image, ImageCms, ImageOps

from ..errors import InputError

MAX_PIXELS = 178_000_000  # just under the size at which Pillow itself refuses
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "QOI", "ICO", "TGA")
Source = str | os.PathLike | IO[bytes] | Image.Image

# Pillow warns from 89 megapixels, which cameras exceed; `open_picture` holds the limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_picture(source: Source) -> Image.Image:
    """Read the header only, and refuse a picture too large to decode."""
    with suppress(Image.DecompressionBombError):
        source = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else source
        image = source if isinstance(source, Image.Image) else Image.open(source, formats=FORMATS)
        if image.width * image.height <= MAX_PIXELS:
            return image
    raise InputError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels")


def upright_size(image: Image.Image) -> tuple[int, int]:
    """(height, width) as a viewer shows it, without decoding."""
    # Pillow turns TIFFs itself, and decodes a whole PNG to look for EXIF that its header did not announce.
    turned = image.format != "TIFF" and "exif" in image.info and image.getexif().get(0x0112) in (5, 6, 7, 8)
    return (image.width, image.height) if turned else (image.height, image.width)


def as_viewed(image: Image.Image, keep_alpha: bool = False, deep: bool = False) -> Image.Image:
    """Upright, in sRGB, 8 bits, with alpha over white: mode L or RGB, or else RGBA if `keep_alpha`.

    With `deep`, 16-bit and float grey pictures come back in mode F, on the same 0..255 scale.
    """
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, dtype=np.float32)
        if not np.isfinite(values).all():
            raise InputError("it holds values that are not finite")
        top = 1 if image.mode == "F" else 65535
        if not image.mode.startswith("I;16") and not -0.01 * top <= values.min() <= values.max() <= 1.01 * top:
            raise InputError(f"its values run from {values.min():g} to {values.max():g}; scale them to 0..{top}")
        values = (values * (255 / top)).clip(0, 255)
        if deep and not keep_alpha:
            return Image.fromarray(values)
        image = Image.fromarray(values.round().astype(np.uint8))
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = image.convert("RGBA")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers too ignore a profile that is broken or does not fit
            srgb, mode = ImageCms.createProfile("sRGB"), "RGBA" if image.mode == "RGBA" else "RGB"
            if image.mode in ("RGB", "RGBA", "CMYK"):
                image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode) or image
    if keep_alpha:
        return image.convert("RGBA")
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    mode = "L" if image.mode in ("1", "L") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def read_pixels(
    source: Source, size: tuple[int, int], channels: int, max_aspect: float = 1.0, deep: bool = False
) -> np.ndarray:
    """(height, width, channels) that covers `size`: shrunk with antialiasing, then cropped about the centre.

    The longer side keeps up to `max_aspect` times its share, for random crops. The type is uint8, or with
    `deep` uint16.
    """
    image = open_picture(source)
    if not isinstance(source, Image.Image):
        image.draft(None, (4 * max(size),) * 2)  # a large JPEG decodes at a fraction of its size
    image = as_viewed(image, keep_alpha=channels == 4, deep=deep)
    scale = max(size[0] / image.height, size[1] / image.width)
    height, width = (
        min(max(side, round(have * scale)), int(side * max_aspect)) for side, have in zip(size, image.size[::-1])
    )
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    if image.mode != "F":
        image = image.convert(MODES[channels])
    pixels = np.broadcast_to(np.atleast_3d(np.asarray(image)), (height, width, channels))
    return (pixels.clip(0, 255) * 257.0).round().astype(np.uint16) if deep else pixels
