"""Listing a folder, and telling what each file is. `datasets`' own loader guesses from names and drops the rest."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InputError
from ..runs.names import BOOKKEEPING, INDEX, RUN_MARKER
from ..runs.outputs import our_pictures

TIFF_SUFFIXES = (".tif", ".tiff")
# These claim to be pictures, so one that will not open is damaged. Any other file is judged by its content.
PICTURE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl"),
    *(".pbm", ".pgm", ".png", ".ppm", ".qoi", ".tga", *TIFF_SUFFIXES, ".webp"),
)
TABLE_SUFFIXES = (".parquet", ".arrow")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
CONTAINER_SUFFIXES = (".zip", *TAR_SUFFIXES, ".npy", ".npz")
METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")

# Where programs keep their own copies and thumbnails, and where systems keep what was deleted.
_NEVER_DATA = re.compile(
    r"(?:^|/)(?:\._|\.trashed-|(?:\.cache|\.git|\.ipynb_checkpoints|\.thumbnails|@eaDir|__MACOSX|\.Trash(?:es|-\d+)?"
    r"|\$RECYCLE\.BIN|RECYCLER|#recycle|System Volume Information|lost\+found)/)",
    re.IGNORECASE,
)


def is_never_data(name: str) -> bool:
    return bool(_NEVER_DATA.search(name))


def kind_of_file(name: str) -> str:
    """By its name alone: picture, metadata, table, container, junk or other."""
    lower = name.lower()
    if is_never_data(name):
        return "junk"
    if lower.endswith(PICTURE_SUFFIXES):
        return "picture"
    if lower.rpartition("/")[2] in METADATA_FILES:
        return "metadata"
    return "table" if lower.endswith(TABLE_SUFFIXES) else "container" if lower.endswith(CONTAINER_SUFFIXES) else "other"


@dataclass
class Listing:
    """Names are relative to the folder, with forward slashes."""

    files: list[str] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)  # numbered pictures that our commands wrote
    passed_over: list[str] = field(default_factory=list)  # with a trailing slash, folders that were not entered


def list_folder(root: Path) -> Listing:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder" if root.exists() else f"the folder {root} does not exist")
    listing, samples, sheets = Listing(), set[str](), set[str]()
    for name in _walk(str(root), "", frozenset(), samples, sheets):
        is_left_out = name.endswith("/") or name in sheets
        (listing.passed_over if is_left_out else listing.samples if name in samples else listing.files).append(name)
    listing.files.sort()
    return listing


def _walk(folder: str, prefix: str, ancestors: frozenset[str], samples: set[str], sheets: set[str]) -> Iterator[str]:
    """Adds to `samples` and `sheets` the names of our own pictures, before it yields them."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    try:
        with os.scandir(folder) as found:
            entries = {entry.name: entry for entry in found}
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}") from error
    if prefix and (RUN_MARKER in entries or INDEX in entries):
        yield prefix
        return
    for kept, names in zip((samples, sheets), our_pictures(Path(folder), entries.keys())):
        kept.update(prefix + name for name in names)
    for name, entry in entries.items():
        if not entry.is_dir():
            # A pipe or a device would never finish being read. A broken link is left for decoding to name.
            yield prefix + name + "/" * (not entry.is_file() and os.path.exists(entry.path))
        elif is_never_data(f"{name}/"):
            yield f"{prefix}{name}/"
        elif name != BOOKKEEPING:
            yield from _walk(entry.path, f"{prefix}{name}/", ancestors | {real}, samples, sheets)


def shared_depth(names: list[str]) -> int:
    """How many folders deep all the pictures lie together."""
    return os.path.commonprefix([min(names), max(names)]).count("/")
