"""TIFF files as cameras, scanners and microscopes write them: deep, float, many bands, and stacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from ..errors import InputError
from .raster import Raster, check_area, kind_of, split_alpha, too_many_bands

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2
PREMULTIPLIED_ALPHA, PLAIN_ALPHA = 1, 2
ORIENTATION, ICC_PROFILE = 274, 34675

# A page's number, and its offset in the file, which spares reading all the pages before it.
Page = tuple[int, int]


@contextmanager
def _opened(file: str | IO[bytes]) -> Iterator[Any]:
    import tifffile

    if not isinstance(file, str):
        file.seek(0)
    with tifffile.TiffFile(file) as tiff:  # type: ignore[arg-type]
        yield tiff


def _pictures(tiff: Any) -> list[Page]:
    tiff.pages.useframes = False
    found = [(number, page.offset) for number, page in enumerate(tiff.pages) if not (page.is_reduced or page.is_mask)]
    if tiff.is_imagej and (tiff.imagej_metadata or {}).get("images", 1) > len(found):
        raise InputError("it is an ImageJ stack whose pages are not all listed; save it as BigTIFF")
    return found or [(0, tiff.pages[0].offset)]


def list_pages(file: str | IO[bytes]) -> list[Page]:
    """Those that are pictures, and not thumbnails or masks."""
    with _opened(file) as tiff:
        return _pictures(tiff)


@contextmanager
def _page(file: str | IO[bytes], place: Page | None) -> Iterator[tuple[int, Any]]:
    import tifffile

    with _opened(file) as tiff:
        pages = [place] if place else _pictures(tiff)
        if len(pages) > 1:
            raise InputError(f"it is a stack of {len(pages)} pages, where one picture is needed")
        number, offset = pages[0]
        tiff.filehandle.seek(offset)
        page = tifffile.TiffPage(tiff, index=number)
        check_area(page.imagelength, page.imagewidth)
        yield number, page


def upright_size(file: str | IO[bytes], place: Page | None) -> tuple[int, int]:
    with _page(file, place) as (_, page):
        size = page.imagelength, page.imagewidth
        return size[::-1] if page.tags.valueof(ORIENTATION, 1) > 4 else size


def read(file: str | IO[bytes], place: Page | None) -> Raster | int:
    """The page, or its number if it is an ordinary picture or in a colour model that Pillow converts."""
    with _page(file, place) as (number, page):
        bands, extra = page.samplesperpixel, tuple(page.extrasamples)
        if page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB) or page.bitspersample in (1, 2, 4):
            return number
        has_alpha = bool(extra) and extra[-1] in (PREMULTIPLIED_ALPHA, PLAIN_ALPHA)
        # Editors store a selection as a fourth channel of RGB, which no viewer shows.
        colours = 3 if page.photometric == RGB and bands == 4 else bands - has_alpha
        if colours not in (1, 3):
            raise too_many_bands(bands)
        if page.imagedepth > 1:
            raise InputError(f"it is a volume of {page.imagedepth} slices in one page; save it as a stack")
        if number == 0 and page.dtype == np.uint8 and (page.photometric == RGB or bands == 1):
            return number
        values = page.asarray(squeeze=False, maxworkers=1)  # (separate bands, depth, H, W, contiguous bands)
        values = np.moveaxis(values[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, bands)
        kind = kind_of(values.dtype, page.bitspersample if isinstance(page.bitspersample, int) else 8)
        values, alpha = split_alpha(values[..., : colours + has_alpha], kind)
        return Raster(
            values,
            kind,
            alpha,
            white_is_zero=page.photometric == WHITE_IS_ZERO,
            premultiplied=has_alpha and extra[-1] == PREMULTIPLIED_ALPHA,
            orientation=int(page.tags.valueof(ORIENTATION, 1)),
            profile=page.tags.valueof(ICC_PROFILE),
        )
