"""Lists a folder and finds the pictures in its files, archives and arrays, each named as if unpacked in place."""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..images.decoding import DECODER_ERRORS, Page, list_pages, sniff
from ..runs.names import BOOKKEEPING, INDEX, RUN_MARKER
from ..runs.pictures import our_pictures
from .archives import MAX_BYTES_IN_MEMORY, TAR_SUFFIXES, TIFF_SUFFIXES, UNZIP_ERRORS, Archive, reading
from .arrays import Shape, check_matrices, check_planes, is_one_picture, name_columns
from .rows import Row, Rows
from .splits import split_by_name, split_words

# These claim to be pictures, so one that will not open is damaged. Any other file is judged by its content.
PICTURE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl"),
    *(".pbm", ".pgm", ".png", ".ppm", ".qoi", ".tga", *TIFF_SUFFIXES, ".webp"),
)
TABLE_SUFFIXES = (".parquet", ".arrow")
CONTAINER_SUFFIXES = (".zip", *TAR_SUFFIXES, ".npy", ".npz")
DATASET_SUFFIXES = (*TABLE_SUFFIXES, *CONTAINER_SUFFIXES, *TIFF_SUFFIXES)  # of files that are a dataset on their own
SIDECARS = ("cls", "txt", "json")  # WebDataset's fields beside a picture
OPEN_ARRAYS = 16
Record = dict[str, Any]  # what a metadata file or a container says of one picture
METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
STYLEGAN_LABELS = "dataset.json"
FILE_NAME = "file_name"  # the column of a metadata file; in a record, the column that its picture is in

# Where programs keep their own copies and thumbnails, and where systems keep what was deleted.
_NEVER_DATA = re.compile(
    r"(?:^|/)(?:\._|\.trashed-|(?:\.cache|\.git|\.ipynb_checkpoints|\.thumbnails|@eaDir|__MACOSX|\.Trash(?:es|-\d+)?"
    r"|\$RECYCLE\.BIN|RECYCLER|#recycle|System Volume Information|lost\+found)/)",
    re.IGNORECASE,
)


def kind_of_file(name: str) -> str:
    """Classify a file by its name alone: picture, metadata, table, container, junk or other."""
    lower = name.lower()
    if _NEVER_DATA.search(name):
        return "junk"
    if lower.endswith(PICTURE_SUFFIXES):
        return "picture"
    if lower.rpartition("/")[2] in (*METADATA_FILES, STYLEGAN_LABELS):
        return "metadata"
    return "table" if lower.endswith(TABLE_SUFFIXES) else "container" if lower.endswith(CONTAINER_SUFFIXES) else "other"


@dataclass
class Listing:
    """The files under a folder, by their relative names with forward slashes."""

    files: list[str] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)  # numbered pictures that our commands wrote
    passed_over: list[str] = field(default_factory=list)  # with a trailing slash, folders that were not entered


def list_folder(root: Path) -> Listing:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder" if root.exists() else f"the folder {root} does not exist")
    listing = Listing()
    _walk(str(root), "", frozenset(), listing, set(), set())
    listing.files.sort()
    return listing


def _walk(
    folder: str, prefix: str, ancestors: frozenset[str], into: Listing, samples: set[str], grids: set[str]
) -> None:
    """Add a folder's files to a listing. `samples` and `grids` collect the names of the pictures that we wrote."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    try:
        with os.scandir(folder) as found:
            entries = {entry.name: entry for entry in found}
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}") from error
    if prefix and (RUN_MARKER in entries or INDEX in entries):
        into.passed_over.append(prefix)
        return
    for kept, names in zip((samples, grids), our_pictures(Path(folder), entries.keys())):
        kept.update(prefix + name for name in names)
    for name, entry in entries.items():
        path = prefix + name
        if entry.is_dir() and not _NEVER_DATA.search(f"{name}/"):
            if name != BOOKKEEPING:
                _walk(entry.path, f"{path}/", ancestors | {real}, into, samples, grids)
        elif not entry.is_file() and os.path.exists(entry.path):
            # A pipe or a device would never finish being read. A broken link is left for decoding to name.
            into.passed_over.append(f"{path}/")
        else:
            (into.passed_over if path in grids else into.samples if path in samples else into.files).append(path)


class Item(NamedTuple):
    """One picture that was found."""

    name: str  # its folders give its split and its class
    row: Row
    path: str  # the file on disk
    record: Callable[[], Record] | None = None  # what its container says of it
    field: str | None = None  # in a tar: all after the first dot


@dataclass
class Found:
    """The pictures in some files, the metadata files beside them, and the files that are neither."""

    channels: int | None  # that the user or the model says the pictures have
    # The shapes of the arrays and TIFFs that may be read in two ways, by their names.
    stacks: dict[str, Shape] = field(default_factory=dict)
    matrices: dict[str, Shape] = field(default_factory=dict)
    items: list[Item] = field(default_factory=list)
    metadata: list[tuple[str, Callable[[], bytes]]] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    # A mapped array holds its file open, and there may be more of them than a process may open.
    load: Callable[[str, str], np.ndarray] = field(default_factory=lambda: lru_cache(OPEN_ARRAYS)(_load))

    def check_axes(self) -> None:
        """Refuse arrays and TIFFs that could be read in two ways."""
        check_planes(self.stacks, self.channels)
        if self.matrices and len(self.matrices) == len(self.items):
            check_matrices(next(iter(self.matrices)), [*self.matrices.values()])


def rows_of(items: Sequence[Item]) -> Rows:
    rows = [item.row for item in items]
    return Rows.of(rows, "\0".join(row.name for row in rows), (item.path for item in items))


def find_pictures(root: Path, names: list[str], cache_dir: Path, channels: int | None = None) -> Found:
    found, base = Found(channels), os.path.join(root, "")
    kinds = [kind_of_file(name) for name in names]
    stems = {re.sub(r"[\W\d_]+", "", name.partition(".")[0]) for name, kind in zip(names, kinds) if kind == "container"}
    for name, kind in zip(names, kinds):
        path = base + name
        if kind == "metadata":
            found.metadata.append((name, Path(path).read_bytes))
        elif kind == "container" and name.lower().endswith(".npy"):
            _add_array(found, _folder_for(name, len(stems) > 1) + "0", path, path, path)
        elif kind == "container" and name.lower().endswith(".npz"):
            _add_arrays(found, name, Archive(path, cache_dir), len(stems) > 1)
        elif kind == "container":
            _add_archive(found, name, Archive(path, cache_dir), len(stems) > 1)
        elif kind == "picture" or (kind == "other" and (detected := sniff(path))):
            is_tiff = name.lower().endswith(TIFF_SUFFIXES) or (kind == "other" and detected == "TIFF")
            _add_picture(found, Item(name, Row(path, partial(str, path)), path), is_tiff)
        else:
            found.passed_over.append(name)
    return found


def _folder_for(container: str, is_named: bool) -> str:
    """Name the folder that a container unpacks into: its own for `cats.zip` beside `dogs.zip`, but not for shards."""
    folder, file = posixpath.split(container)
    return posixpath.join(folder, file.partition(".")[0] if is_named else "", "")


def _add_picture(found: Found, item: Item, is_tiff: bool) -> None:
    pages: list[Page] = []
    if is_tiff:
        with suppress(*DECODER_ERRORS, *UNZIP_ERRORS):  # decoding will name it
            pages, shape = list_pages(item.row.open(), found.channels)  # type: ignore[arg-type]
            if shape:
                found.stacks[item.row.name] = shape
    if len(pages) < 2 and all(len(page) == 2 for page in pages):
        found.items.append(item)
    else:
        for page in pages:
            found.items.append(item._replace(row=Row(f"{item.row.name}, page {page[0] + 1}", item.row.open, page)))


def _add_archive(found: Found, name: str, archive: Archive, is_named: bool) -> None:
    is_flat = not any("/" in member for member in archive.members if kind_of_file(member) != "junk")
    folder = _folder_for(name, is_named and is_flat)
    sidecars: dict[str, dict[str, str]] = defaultdict(dict)
    for member in archive.members if archive.is_tar else ():
        key, part = _key_and_field(member)
        if part in SIDECARS:
            sidecars[key][part] = member
    for member in archive.members:
        kind, shown, opener = kind_of_file(member), f"{member} in {archive.path}", partial(archive.open, member)
        key, part = _key_and_field(member) if archive.is_tar else ("", "")
        if kind == "metadata":
            found.metadata.append((folder + member, partial(archive.read, member)))
        elif member.lower().endswith(".npy") and kind != "junk":
            _add_array(found, folder + member, archive.unpack(member), shown, archive.path)
        elif kind == "picture" or (kind == "other" and part not in SIDECARS and sniff(opener())):
            is_tiff = member.lower().endswith(TIFF_SUFFIXES)
            is_large = is_tiff and archive.size(member) > MAX_BYTES_IN_MEMORY // 32
            row = Row(shown, partial(str, archive.unpack(member)) if is_large else opener)
            record = partial(_sidecar_record, archive, sidecars[key]) if key in sidecars else None
            _add_picture(found, Item(folder + member, row, archive.path, record, part or None), is_tiff)
        elif part not in SIDECARS:
            found.passed_over.append(f"{name}/{member}")


def _key_and_field(member: str) -> tuple[str, str]:
    folder, _, file = member.rpartition("/")
    stem, _, part = file.partition(".")
    return f"{folder}/{stem}", part.lower()


def _sidecar_record(archive: Archive, members: dict[str, str]) -> Record:
    record: Record = {}
    for part, member in members.items():
        text = archive.open(member).read(2**20).decode(errors="replace")
        with suppress(ValueError, TypeError):
            record |= dict(json.loads(text)) if part == "json" else {part: text}
    return record


def _load(file: str, path: str) -> np.ndarray:
    with reading(path):
        return np.load(file, mmap_mode="r", allow_pickle=False)


def _slice(found: Found, file: str, path: str, index: int) -> np.ndarray:
    return found.load(file, path)[index]


def _add_array(
    found: Found,
    name: str,
    file: str,
    shown: str,
    path: str,
    labels: np.ndarray | None = None,
    column: str | None = None,
) -> None:
    """Add a picture of shape (H, W), (H, W, C) or (C, H, W), or a stack of such pictures."""
    array = _load(file, path)
    about: Record = {FILE_NAME: column} if column else {}
    if array.ndim < 2 or array.shape[1] == 1 == array.ndim - 1:
        found.passed_over.append(shown)
    elif is_one_picture(array.shape, found.channels):
        found.items.append(Item(name, Row(shown, partial(_load, file, path)), path, about.copy if about else None))
        if array.ndim == 2:
            found.matrices[shown] = array.shape
    else:
        if array.ndim == 3 and labels is None:
            found.stacks[shown] = array.shape
        for index in range(len(array)):
            record = about if labels is None else about | {"label": labels[index].item()}
            row = Row(f"{shown}[{index}]", partial(_slice, found, file, path, index))
            found.items.append(Item(name, row, path, record.copy if record else None))


def _add_arrays(found: Found, name: str, archive: Archive, is_named: bool) -> None:
    """Add an .npz file. Keys such as `x_train` name splits, and a lone list of a stack's length is its labels."""
    files, arrays = {member: archive.unpack(member) for member in archive.members}, {}
    for member, file in files.items():
        with suppress(InputError):  # Python objects, which only a pickle holds
            arrays[member] = _load(file, archive.path)
    lists = {member: array for member, array in arrays.items() if array.ndim and array.size == len(array)}
    stacks = [member for member, array in arrays.items() if member not in lists and array.ndim > 2]
    pictures = stacks or [member for member, array in arrays.items() if member not in lists and array.ndim]
    used = set(pictures)
    splits = split_by_name(pictures) if pictures else {}
    for split, members in splits.items():
        columns = name_columns({member: arrays[member] for member in members})
        for member in members:
            words = split_words(member)
            as_long = [key for key, array in lists.items() if len(array) == len(arrays[member])]
            fitting = [key for key in as_long if all(word in key.lower() for word in words)]
            labels = lists[fitting[0]].reshape(-1) if len(fitting) == 1 else None
            used.update(fitting if labels is not None else ())
            folder = _folder_for(name, is_named) + (f"{split}/" if len(splits) > 1 else "")
            shown = f"{member} in {archive.path}"
            _add_array(found, folder + member, files[member], shown, archive.path, labels, columns.get(member))
    found.passed_over += [f"{name}/{member}" for member in files if member not in used]
