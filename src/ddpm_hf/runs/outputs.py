"""Telling our own pictures from a user's, so that they are never taken for data."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from . import legacy
from .file_list import FileList
from .names import BOOKKEEPING, GRID, PREVIEWS, RUN_MARKER, SAMPLES, SET_ASIDE_PREFIX


def our_pictures(folder: Path, entries: Collection[str]) -> tuple[set[str], set[str]]:
    """A folder's samples with their metadata, and all our other pictures at or below it."""
    samples, sheets = set[str](), set[str]()
    if BOOKKEEPING in entries:
        samples, sheets = _listed(folder, "pictures"), _listed(folder, "sheets") | _listed(folder, "model")
    elif GRID in entries and "000000.png" in entries:
        samples = set(legacy.picture_entries(folder))
    if RUN_MARKER in entries:  # earlier releases kept no list
        patterns = (SAMPLES, f"{PREVIEWS}/step-*.png")
        found = (
            path for start in ("", f"{SET_ASIDE_PREFIX}*/") for name in patterns for path in folder.glob(start + name)
        )
        sheets |= {path.relative_to(folder).as_posix() for path in found}
    return samples - {GRID}, sheets | samples & {GRID}


def _listed(folder: Path, purpose: str) -> set[str]:
    """By name and size, which is enough to leave a file out and far quicker than its checksum."""
    names = set()
    for name, entries in FileList(folder, purpose).entries.items():
        with suppress(OSError):
            if (folder / name).stat().st_size in (entry.size for entry in entries):
                names.add(name)
    return names
