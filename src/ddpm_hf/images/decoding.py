"""Decodes a picture to its stored values, and names the cause when that cannot be done."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import pi_heif
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from ..config.options import CHANNEL_COUNTS
from ..errors import InputError
from .ranges import PLAIN

FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "QOI", "ICO", "TGA")
HEAD_BYTES = 132  # to the end of DICOM's signature
MAX_PIXELS = 178_000_000  # just under the size at which Pillow itself refuses
MAX_SURVEYED_SIDE = 256
# What Pillow, its plugins and tifffile raise on a damaged file.
DECODER_ERRORS = (OSError, ValueError, EOFError, SyntaxError, LookupError, TypeError, RuntimeError, struct.error)

# From the TIFF specification, whose tags EXIF shares.
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2
PREMULTIPLIED_ALPHA, PLAIN_ALPHA = 1, 2
ORIENTATION, ICC_PROFILE = 274, 34675

Source = str | os.PathLike | IO[bytes] | Image.Image | np.ndarray
# A TIFF page's number, and its offset in the file, which spares reading all the pages before it.
Page = tuple[int, int]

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


@dataclass(frozen=True)
class Raster:
    """A picture that Pillow cannot hold as it is: deep, float or array data."""

    values: np.ndarray  # (H, W, 1 or 3), as stored
    kind: str  # see `ranges`
    alpha: np.ndarray | None = None  # (H, W, 1), in [0, 1]
    white_is_zero: bool = False
    premultiplied: bool = False
    orientation: int = 1  # EXIF's
    profile: bytes | None = None


def _what_it_is(head: bytes) -> str | None:
    """Say why a file that starts with `head` is no picture, if it is of a known kind."""
    if not head:
        return "the file is empty"
    if head[128:132] == b"DICM":
        return "it is a DICOM file, which must be converted first, as to 16-bit PNG"
    return next((why for start, why in _OTHER_FILES.items() if head.lower().startswith(start.lower())), None)


def diagnose(path: str | os.PathLike) -> str | None:
    """Say what a file is, if it is of a kind that often takes the place of a picture, an archive or weights."""
    with _file(path) as (_, head):
        return _what_it_is(head)


@contextmanager
def _file(source: str | os.PathLike | IO[bytes]) -> Iterator[tuple[IO[bytes], bytes]]:
    """Open a path or rewind a file, and yield it with its first bytes."""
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
        _check_area(MAX_PIXELS, 2)
        raise
    _check_area(image.height, image.width)
    return image


def sniff(source: str | IO[bytes]) -> str | None:
    """Return a file's picture format, judged by its content, or None if it is no picture."""
    with suppress(OSError, ValueError), _file(source) as (file, head):
        if head.startswith(TIFF_SIGNATURES):
            return "TIFF"
        try:
            return Image.open(file, formats=FORMATS).format
        except Image.DecompressionBombError:
            return "too large"  # which decoding will say by name
    return None


def orientation_of(image: Image.Image) -> int:
    """Return the EXIF orientation. Broken EXIF is ignored, as viewers do, and Pillow turns TIFFs itself."""
    if image.format != "TIFF" and {"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"} & image.info.keys():
        with suppress(*DECODER_ERRORS):
            return int(image.getexif().get(ORIENTATION, 1))
    return 1


def upright_size(source: Source, page: Page | None = None) -> tuple[int, int]:
    """Return (height, width) as a viewer shows it, without decoding a large picture."""
    if isinstance(source, np.ndarray):
        height, width, _ = _channels_last(source).shape
        return height, width
    if isinstance(source, Image.Image):
        return (source.width, source.height) if orientation_of(source) > 4 else (source.height, source.width)
    with _file(source) as (file, head):
        if head.startswith(TIFF_SIGNATURES):
            with _tiff_page(file, page) as (_, found):
                size = found.imagelength, found.imagewidth
                return size[::-1] if found.tags.valueof(ORIENTATION, 1) > 4 else size
        image = _open(file, head)
        if image.format == "PNG" and max(image.size) <= MAX_SURVEYED_SIDE:
            image.load()  # its EXIF may follow the pixels
        return upright_size(image)


def decode(source: Source, page: Page | None, least_side: int) -> Image.Image | Raster:
    """Decode to an 8-bit picture or a `Raster`. A large JPEG is decoded smaller, down to `least_side`."""
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        _check_area(source.height, source.width)
        source.load()
        return _as_stored(source)
    with _file(source) as (file, head):
        found = _decode_tiff(file, page) if head.startswith(TIFF_SIGNATURES) else 0
        if isinstance(found, Raster):
            return found
        image = _open(file, head)
        if found:
            image.seek(found)
        if image.format == "PNG" and head[24] == 16:
            return _deep_png(file, image)
        image.draft(None, (least_side, least_side))
        image.load()
        return _as_stored(image)


def _as_stored(image: Image.Image) -> Image.Image | Raster:
    if not (image.mode.startswith("I") or image.mode == "F"):
        return image
    raster = _from_array(np.asarray(image))
    return replace(raster, orientation=orientation_of(image), profile=image.info.get("icc_profile"))


def _deep_png(file: IO[bytes], image: Image.Image) -> Raster:
    """Decode a 16-bit PNG, of whose colours Pillow would keep only 8 bits."""
    import imagecodecs

    file.seek(0)
    stored = np.atleast_3d(imagecodecs.png_decode(file.read()))
    values, alpha = _split_alpha(stored, kind := _kind_of(stored.dtype))
    return Raster(values, kind, alpha, orientation=orientation_of(image), profile=image.info.get("icc_profile"))


def _check_area(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels")


def _too_many_bands(count: int) -> InputError:
    return InputError(f"it has {count} bands, but a picture has 1 (grey) or 3 (colour), and may have alpha")


def _kind_of(dtype: np.dtype, bits: int | None = None) -> str:
    if dtype.kind not in "buif":
        raise InputError(f"it holds values of type {dtype}, which are no pixels")
    if dtype.kind == "f":
        return "float"
    bits = bits or (1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return f"uint{bits}" if dtype.kind in "bu" and bits < 16 else "integer"


def _split_alpha(values: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Split off the last of two or four channels as alpha, scaled to [0, 1]."""
    if values.shape[2] not in (2, 4):
        return values, None
    alpha = values[..., -1:].astype(np.float32)
    opaque = {"float": 1, PLAIN: 255}.get(kind) or (65535 if kind == "integer" else 2 ** int(kind[4:]) - 1)
    if values.dtype != np.uint16 and kind in ("float", "integer") and 1 < alpha.max() <= 255:
        opaque = 255  # 8-bit pictures in a wider array
    return values[..., :-1], (alpha / opaque).clip(0, 1)


def _channels_last(array: np.ndarray) -> np.ndarray:
    """Arrange one picture of shape (H, W), (H, W, C) or (C, H, W) as (H, W, C)."""
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"an array of shape {array.shape} is no picture")
    if array.ndim == 2:
        return array[..., None]
    if array.shape[2] in CHANNEL_COUNTS:
        return array
    if array.shape[0] in CHANNEL_COUNTS:
        return np.moveaxis(array, 0, 2)
    raise _too_many_bands(min(array.shape[0], array.shape[2]))


def _from_array(array: np.ndarray) -> Raster:
    values, kind = _channels_last(array), _kind_of(array.dtype)
    _check_area(*values.shape[:2])
    values, alpha = _split_alpha(values, kind)
    return Raster(values, kind, alpha)


@contextmanager
def _open_tiff(file: IO[bytes]) -> Iterator[Any]:
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:  # type: ignore[arg-type]
        yield tiff


def _picture_pages(tiff: Any) -> list[Page]:
    tiff.pages.useframes = False
    found = [(number, page.offset) for number, page in enumerate(tiff.pages) if not (page.is_reduced or page.is_mask)]
    if tiff.is_imagej and (tiff.imagej_metadata or {}).get("images", 1) > len(found):
        raise InputError("it is an ImageJ stack whose pages are not all listed; save it as BigTIFF")
    return found or [(0, tiff.pages[0].offset)]


def list_pages(source: str | IO[bytes]) -> list[Page]:
    """List the pages of a TIFF that are pictures, and not thumbnails or masks."""
    with _file(source) as (file, _), _open_tiff(file) as tiff:
        return _picture_pages(tiff)


@contextmanager
def _tiff_page(file: IO[bytes], place: Page | None) -> Iterator[tuple[int, Any]]:
    import tifffile

    with _open_tiff(file) as tiff:
        pages = [place] if place else _picture_pages(tiff)
        if len(pages) > 1:
            raise InputError(f"it is a stack of {len(pages)} pages, where one picture is needed")
        number, offset = pages[0]
        tiff.filehandle.seek(offset)
        page = tifffile.TiffPage(tiff, index=number)
        _check_area(page.imagelength, page.imagewidth)
        yield number, page


def _decode_tiff(file: IO[bytes], place: Page | None) -> Raster | int:
    """Decode a page. For an ordinary picture, or a colour model that Pillow converts, return only its number."""
    with _tiff_page(file, place) as (number, page):
        bands, extra = page.samplesperpixel, tuple(page.extrasamples)
        if page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB) or page.bitspersample in (1, 2, 4):
            return number
        has_alpha = bool(extra) and extra[-1] in (PREMULTIPLIED_ALPHA, PLAIN_ALPHA)
        # Editors store a selection as a fourth channel of RGB, which no viewer shows.
        colours = 3 if page.photometric == RGB and bands == 4 else bands - has_alpha
        if colours not in (1, 3):
            raise _too_many_bands(bands)
        if page.imagedepth > 1:
            raise InputError(f"it is a volume of {page.imagedepth} slices in one page; save it as a stack")
        if number == 0 and page.dtype == np.uint8 and (page.photometric == RGB or bands == 1):
            return number
        values = page.asarray(squeeze=False, maxworkers=1)  # (separate bands, depth, H, W, contiguous bands)
        values = np.moveaxis(values[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, bands)
        kind = _kind_of(values.dtype, page.bitspersample if isinstance(page.bitspersample, int) else 8)
        values, alpha = _split_alpha(values[..., : colours + has_alpha], kind)
        return Raster(
            values,
            kind,
            alpha,
            white_is_zero=page.photometric == WHITE_IS_ZERO,
            premultiplied=has_alpha and extra[-1] == PREMULTIPLIED_ALPHA,
            orientation=int(page.tags.valueof(ORIENTATION, 1)),
            profile=page.tags.valueof(ICC_PROFILE),
        )
