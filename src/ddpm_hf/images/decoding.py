"""From a file to its stored values, and the true cause when that cannot be done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO

import numpy as np
import pi_heif
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from ..errors import InputError
from . import tiff
from .raster import MAX_PIXELS, Raster, channels_last, check_area, from_array, kind_of, split_alpha

FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "QOI", "ICO", "TGA")
HEAD_BYTES = 132
EXIF_ORIENTATION = 0x0112
MAX_SURVEYED_SIDE = 256
Source = str | os.PathLike | IO[bytes] | Image.Image | np.ndarray

pi_heif.register_heif_opener()
# Editors leave megabytes of XMP and ICC data in a PNG, where Pillow stops at one.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**26)

_OTHER_FILES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"\xff\x0a": "it is JPEG XL, which must be converted first",
    b"\0\0\0\x0cJXL ": "it is JPEG XL, which must be converted first",
    b"<!doctype html": "it is a web page, as a failed download leaves",
    b"<html": "it is a web page, as a failed download leaves",
}


def _what_it_is(head: bytes) -> str | None:
    """Why a file that starts so is no picture, if it is of a known kind."""
    if not head:
        return "the file is empty"
    if head[128:132] == b"DICM":
        return "it is a DICOM file, which must be converted first, as to 16-bit PNG"
    return next((why for start, why in _OTHER_FILES.items() if head.lower().startswith(start.lower())), None)


def diagnose(path: str | os.PathLike) -> str | None:
    """What a file is, if it is of a known kind that takes the place of a picture, an archive or weights."""
    with _file(path) as (_, head):
        return _what_it_is(head)


@contextmanager
def _file(source: str | os.PathLike | IO[bytes]) -> Iterator[tuple[IO[bytes], bytes]]:
    """The open file, and its first bytes."""
    if isinstance(source, str | os.PathLike):
        with open(os.path.expanduser(source), "rb") as file:
            yield file, file.peek(HEAD_BYTES)[:HEAD_BYTES]
    else:
        source.seek(0)
        head = source.read(HEAD_BYTES)
        source.seek(0)
        yield source, head


def _open(file: IO[bytes], head: bytes) -> Image.Image:
    """Read the header only, and refuse a picture too large to decode."""
    try:
        image = Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        raise InputError(_what_it_is(head) or "it is not in a picture format that can be read") from None
    except Image.DecompressionBombError:
        check_area(MAX_PIXELS, 2)
        raise
    check_area(image.height, image.width)
    return image


def sniff(source: str | IO[bytes]) -> str | None:
    """The format of a file whose name says nothing; None if it is no picture."""
    with suppress(OSError, ValueError), _file(source) as (file, head):
        if head.startswith(tiff.SIGNATURES):
            return "TIFF"
        try:
            return Image.open(file, formats=FORMATS).format
        except Image.DecompressionBombError:
            return "too large"  # which decoding will say by name
    return None


def orientation_of(image: Image.Image) -> int:
    """Viewers show a picture whose EXIF is broken as it is stored. Pillow turns TIFFs itself."""
    if image.format != "TIFF" and {"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"} & image.info.keys():
        with suppress(Exception):
            return int(image.getexif().get(EXIF_ORIENTATION, 1))
    return 1


def upright_size(source: Source, page: tiff.Page | None = None) -> tuple[int, int]:
    """(height, width) as a viewer shows it, without decoding a large picture."""
    if isinstance(source, np.ndarray):
        height, width, _ = channels_last(source).shape
        return height, width
    if isinstance(source, Image.Image):
        return (source.width, source.height) if orientation_of(source) > 4 else (source.height, source.width)
    with _file(source) as (file, head):
        if head.startswith(tiff.SIGNATURES):
            return tiff.upright_size(file, page)
        image = _open(file, head)
        if image.format == "PNG" and max(image.size) <= MAX_SURVEYED_SIDE:
            image.load()  # its EXIF may follow the pixels
        return upright_size(image)


def decode(source: Source, page: tiff.Page | None, least_side: int) -> Image.Image | Raster:
    """An 8-bit picture, or a `Raster`. A large JPEG decodes at a fraction of its size, down to `least_side`."""
    if isinstance(source, np.ndarray):
        return from_array(source)
    if isinstance(source, Image.Image):
        check_area(source.height, source.width)
        source.load()
        return _as_stored(source)
    with _file(source) as (file, head):
        number = 0
        if head.startswith(tiff.SIGNATURES):
            found = tiff.read(file, page)
            if isinstance(found, Raster):
                return found
            number = found
        image = _open(file, head)
        if number:
            image.seek(number)
        if image.format == "PNG" and head[24] == 16:
            return _deep_png(file, image)
        image.draft(None, (least_side, least_side))
        image.load()
        return _as_stored(image)


def _as_stored(image: Image.Image) -> Image.Image | Raster:
    if not (image.mode.startswith("I") or image.mode == "F"):
        return image
    raster = from_array(np.asarray(image))
    return replace(raster, orientation=orientation_of(image), profile=image.info.get("icc_profile"))


def _deep_png(file: IO[bytes], image: Image.Image) -> Raster:
    """Pillow would keep only 8 bits of its colours."""
    import imagecodecs

    file.seek(0)
    stored = np.atleast_3d(imagecodecs.png_decode(file.read()))
    values, alpha = split_alpha(stored, kind := kind_of(stored.dtype))
    return Raster(values, kind, alpha, orientation=orientation_of(image), profile=image.info.get("icc_profile"))
