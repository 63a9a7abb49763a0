"""Decodes a picture to its stored values, and names the cause when that cannot be done."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from ..config.options import CHANNEL_COUNTS, MAX_BANDS
from ..errors import InputError, flag
from .ranges import PLAIN

FORMATS: tuple[str, ...] = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "QOI", "ICO", "TGA")
HEAD_BYTES = 132  # to the end of DICOM's signature
MAX_PIXELS = 178_000_000  # just under the size at which Pillow itself refuses
MAX_SURVEYED_SIDE = 256
# What Pillow, its plugins and tifffile raise on a damaged file.
DECODER_ERRORS = (OSError, ValueError, EOFError, SyntaxError, LookupError, TypeError, RuntimeError, struct.error)

# From the TIFF specification, whose tags EXIF shares.
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2
PREMULTIPLIED_ALPHA, PLAIN_ALPHA = 1, 2
ORIENTATION, PHOTOSHOP, ICC_PROFILE = 274, 34377, 34675

Source = str | os.PathLike | IO[bytes] | Image.Image | np.ndarray
# A TIFF page's number and its offset in the file, which spares reading all the pages before it. The offsets of any
# further bands follow.
Page = tuple[int, ...]

if find_spec("pillow_heif"):  # an extra, because its wheels hold GPL code
    import_module("pillow_heif").register_heif_opener()
    FORMATS += ("HEIF",)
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

    values: np.ndarray  # (H, W, 1 or 3) or any number of bands, as stored
    kind: str  # see `ranges`
    alpha: np.ndarray | None = None  # (H, W, 1), in [0, 1]
    white_is_zero: bool = False
    premultiplied: bool = False
    orientation: int = 1  # EXIF's
    profile: bytes | None = None


def _lacks_heic(head: bytes) -> bool:
    return "HEIF" not in FORMATS and head[4:8] == b"ftyp" and (b"hei" in head[8:40] or b"hev" in head[8:12])


def _what_it_is(head: bytes) -> str | None:
    """Say why a file that starts with `head` is no picture, if it is of a known kind."""
    if not head:
        return "the file is empty"
    if _lacks_heic(head):
        return "it is a HEIC photograph, which needs ddpm-hf's `heic` extra: pip install pillow-heif"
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
        if _lacks_heic(head):
            return "HEIF"  # which decoding will say by name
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


def count_bands(source: Source, page: Page | None, asked: int | None) -> int | None:
    """Return how many bands of data a picture has, or None if it is grey or colour, with or without alpha."""
    count = 0
    if isinstance(source, np.ndarray):
        count = _channels_last(source).shape[2]
    elif not isinstance(source, Image.Image):
        with _file(source) as (file, head):
            if head.startswith(TIFF_SIGNATURES):
                with _tiff_page(file, page) as (_, found):
                    # Editors store a selection as a fourth channel of RGB, which no viewer shows.
                    is_edited = PHOTOSHOP in found.tags or (found.dtype == np.uint8 and not found.is_geotiff)
                    is_colour = found.photometric == RGB and found.samplesperpixel == 4 and is_edited and asked != 4
                    if found.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB) and not is_colour:
                        count = len(page[1:] if page else [0]) * found.samplesperpixel - _has_alpha(found)
    return None if count in (0, 1, 3) else count


def decode(source: Source, page: Page | None, least_side: int, as_bands: bool = False) -> Image.Image | Raster:
    """Decode to an 8-bit picture or a `Raster`. A large JPEG is decoded smaller, down to `least_side`.

    With `as_bands` an array or a TIFF keeps every band that it does not call alpha.
    """
    if isinstance(source, np.ndarray):
        return _from_array(source, as_bands)
    if isinstance(source, Image.Image):
        _check_area(source.height, source.width)
        source.load()
        return _as_stored(source)
    with _file(source) as (file, head):
        found = _decode_tiff(file, page, as_bands) if head.startswith(TIFF_SIGNATURES) else 0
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
    return InputError(f"it has {count} bands, but it is being read as grey or colour; pass {flag('channels', count)}")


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
    first, middle, last = array.shape
    # The channels are on the axis that has a picture's usual count, or else leaves a square, or else is shorter.
    is_first = (first in (1, 3), middle == last, first in CHANNEL_COUNTS, -first)
    is_last = (last in (1, 3), first == middle, last in CHANNEL_COUNTS, -last)
    values = np.moveaxis(array, 0, 2) if is_first > is_last else array
    if values.shape[2] > MAX_BANDS:
        raise InputError(f"an array of shape {array.shape} has more than the limit of {MAX_BANDS} bands")
    return values


def _from_array(array: np.ndarray, as_bands: bool = False) -> Raster:
    values, kind = _channels_last(array), _kind_of(array.dtype)
    _check_area(*values.shape[:2])
    if as_bands:
        return Raster(values, kind)
    if values.shape[2] not in CHANNEL_COUNTS:
        raise _too_many_bands(values.shape[2])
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
    found: list[Page] = [
        (at, page.offset) for at, page in enumerate(tiff.pages) if not (page.is_reduced or page.is_mask)
    ]
    if tiff.is_imagej and (tiff.imagej_metadata or {}).get("images", 1) > len(found):
        raise InputError("it is an ImageJ stack whose pages are not all listed; save it as BigTIFF")
    return found or [(0, tiff.pages[0].offset)]


def list_pages(source: str | IO[bytes], channels: int | None) -> tuple[list[Page], tuple[int, ...] | None]:
    """List the pictures of a TIFF, and give its shape if it does not say whether its pages are bands.

    Pages are bands if the file has an axis for them, or if there are as many as `channels`.
    """
    with _file(source) as (file, _), _open_tiff(file) as tiff:
        pages, first = _picture_pages(tiff), tiff.pages.first
        if len(pages) < 2 or first.samplesperpixel > 1 or channels == 1:
            return pages, None
        series = tiff.series[0] if tiff.is_imagej or tiff.is_ome or tiff.is_shaped else None
        axes, shape = (series.axes[:-2], series.shape[:-2]) if series else ("Q", (len(pages),))
    if "C" not in axes and channels in shape:
        axes = "Q" * shape.index(channels) + "C"
    if "C" not in axes or len(pages) % math.prod(shape):
        return pages, (len(pages), *first.shape) if axes in ("Q", "I") else None
    band = axes.index("C")
    places = np.moveaxis(np.arange(len(pages)).reshape(-1, *shape), band + 1, -1).reshape(-1, shape[band])
    return [(pages[row[0]][0], *(pages[place][1] for place in row)) for row in places.tolist()], None


@contextmanager
def _tiff_page(file: IO[bytes], place: Page | None) -> Iterator[tuple[int, Any]]:
    import tifffile

    with _open_tiff(file) as tiff:
        pages = [place] if place else _picture_pages(tiff)
        if len(pages) > 1:
            raise InputError(f"it is a stack of {len(pages)} pages, where one picture is needed")
        number, offset, *_ = pages[0]
        tiff.filehandle.seek(offset)
        page = tifffile.TiffPage(tiff, index=number)
        _check_area(page.imagelength, page.imagewidth)
        yield number, page


def _has_alpha(page: Any) -> bool:
    return bool(page.extrasamples) and page.extrasamples[-1] in (PREMULTIPLIED_ALPHA, PLAIN_ALPHA)


def _decode_tiff(file: IO[bytes], place: Page | None, as_bands: bool) -> Raster | int:
    """Decode a page. For an ordinary picture, or a colour model that Pillow converts, return only its number."""
    if place and len(place) > 2:
        planes: Any = [_decode_tiff(file, (place[0], offset), True) for offset in place[1:]]
        if not as_bands and len(planes) != 3:
            raise _too_many_bands(len(planes))
        return replace(planes[0], values=np.dstack([plane.values for plane in planes]), profile=None)
    with _tiff_page(file, place) as (number, page):
        bands, extra = page.samplesperpixel, tuple(page.extrasamples)
        if page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB) or page.bitspersample in (1, 2, 4):
            return number
        has_alpha = _has_alpha(page)
        colours = 3 if page.photometric == RGB and bands == 4 and not as_bands else bands - has_alpha
        if colours not in (1, 3) and not as_bands:
            raise _too_many_bands(bands)
        if page.imagedepth > 1:
            raise InputError(f"it is a volume of {page.imagedepth} slices in one page; save it as a stack")
        if number == 0 and page.dtype == np.uint8 and (page.photometric == RGB or bands == 1) and not as_bands:
            return number
        values = page.asarray(squeeze=False, maxworkers=1)  # (separate bands, depth, H, W, contiguous bands)
        values = np.moveaxis(values[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, bands)
        kind = _kind_of(values.dtype, page.bitspersample if isinstance(page.bitspersample, int) else 8)
        values = values[..., : colours + (has_alpha and not as_bands)]
        values, alpha = (values, None) if as_bands else _split_alpha(values, kind)
        return Raster(
            values,
            kind,
            alpha,
            white_is_zero=page.photometric == WHITE_IS_ZERO,
            premultiplied=has_alpha and extra[-1] == PREMULTIPLIED_ALPHA,
            orientation=int(page.tags.valueof(ORIENTATION, 1)),
            profile=page.tags.valueof(ICC_PROFILE),
        )
