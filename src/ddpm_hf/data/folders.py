"""Listing a folder of pictures. `datasets`' own loader guesses splits from names and drops what is left."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import UnidentifiedImageError

from ..errors import InputError
from ..images import open_picture
from ..runs.names import BOOKKEEPING, RUN_MARKER

# These claim to be pictures, so one that will not open is damaged. Any other file is judged by its content.
PICTURE_SUFFIXES = frozenset(
    {".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl"}
    | {".pbm", ".pgm", ".png", ".ppm", ".qoi", ".tga", ".tif", ".tiff", ".webp"}
)
# Folders in which programs keep their own copies and thumbnails.
TOOL_FOLDERS = frozenset({".cache", ".git", ".ipynb_checkpoints", ".thumbnails", ".Trashes", "@eaDir"})
TRAIN_SPLITS = ("train", "training")
HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test", "testing")


@dataclass
class Listing:
    """Paths are relative to the folder, with forward slashes, in sorted order."""

    splits: dict[str, list[str]] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)
    has_split_folders: bool = False


def list_folder(root: Path, ignored: Sequence[str] = ()) -> Listing:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder" if root.exists() else f"the folder {root} does not exist")
    listing, pictures = Listing(), list[str]()
    for name in _walk(str(root), "", frozenset()):
        is_picture = name not in ignored and _is_picture(str(root), name)
        (pictures if is_picture else listing.passed_over).append(name)
    if not pictures:
        others = f" among its {len(listing.passed_over)} files" if listing.passed_over else ""
        raise InputError(f"{root} holds no pictures{others}")
    pictures.sort()

    # Only `train` beside `test` or `val`, with nothing else at the top, is plainly a set of splits.
    tops = {name.partition("/")[0].lower() for name in pictures}
    listing.has_split_folders = (
        tops <= {*TRAIN_SPLITS, *HELD_OUT_SPLITS} and len(tops) > 1 and len(tops & {*TRAIN_SPLITS}) == 1
    )
    for name in pictures:
        split = name.partition("/")[0].lower() if listing.has_split_folders else "train"
        listing.splits.setdefault("train" if split in TRAIN_SPLITS else split, []).append(name)
    return listing


def class_depth(names: list[str]) -> int:
    """How many folders deep all the pictures lie together."""
    return os.path.commonprefix([names[0], names[-1]]).count("/")  # sorted, so the ends suffice


def folder_classes(names: list[str], depth: int) -> list[str | None]:
    """Each picture's class: its folder at `depth`, if it has one."""
    parts = (name.split("/")[depth:] for name in names)
    # macOS stores accents decomposed; people type them composed.
    return [unicodedata.normalize("NFC", part[0]) if len(part) > 1 else None for part in parts]


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Files, and with a trailing slash the folders that are not entered."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                yield prefix + entry.name
            elif entry.name == BOOKKEEPING:
                continue
            elif entry.name in TOOL_FOLDERS or os.path.exists(os.path.join(entry.path, RUN_MARKER)):
                yield f"{prefix}{entry.name}/"
            else:
                yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})


def _is_picture(root: str, name: str) -> bool:
    path = os.path.join(root, name)
    if not os.path.isfile(path) and os.path.exists(path):
        return False
    is_resource_fork = os.path.basename(name).startswith("._")
    if os.path.splitext(name)[1].lower() in PICTURE_SUFFIXES and not is_resource_fork:
        return True
    try:
        open_picture(path).close()
    except InputError:
        return True  # too large, which decoding will say by name
    except (UnidentifiedImageError, OSError, ValueError):
        return False
    return True
