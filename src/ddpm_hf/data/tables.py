"""Pictures in a column of a `datasets` table: encoded, named by path, or as arrays."""

import glob
import io
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import xxhash
from datasets.utils.file_utils import xopen

from ..errors import InputError
from .archives import reading
from .config import DataConfig
from .metadata import MAX_CLASSES, pick_column
from .rows import Row, number_labels, stamp_files

UNDECODED = datasets.Image(decode=False)
ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class TableRows:
    table: datasets.Dataset  # one column, "image"
    origins: list[str]

    def __len__(self) -> int:
        return len(self.table)

    @property
    def _is_encoded(self) -> bool:
        return isinstance(self.table.features["image"], datasets.Image)

    def __iter__(self) -> Iterator[Row]:
        table = self.table if self._is_encoded else self.table.with_format("numpy")
        cells = (cell for batch in table.iter(ROWS_AT_ONCE) for cell in batch["image"])
        for number, cell in enumerate(cells):
            yield _row(cell, number) if self._is_encoded else Row(f"row {number}", partial(np.asarray, cell))

    def select(self, indices: np.ndarray) -> "TableRows":
        return TableRows(self.table.select(indices, keep_in_memory=True), self.origins)

    def files(self) -> Iterator[str]:
        yield from self.origins
        yield from (entry["filename"] for entry in self.table.cache_files)
        for chunk in self.table.data.column("image").chunks if self._is_encoded else ():
            paths = chunk.field("path").filter(chunk.field("bytes").is_null()).to_pylist()
            yield from (path.rpartition("::")[2] for path in paths if path)

    def identity(self) -> str:
        return self.table._fingerprint


def _row(cell: dict[str, Any] | None, number: int) -> Row:
    path, content = (cell["path"], cell["bytes"]) if cell else (None, None)
    if content is None and path:
        return Row(path, partial(_read_member, path)) if "::" in path else Row(path, partial(str, path))
    return Row(f"row {number}" + (f" ({path})" if path else ""), partial(io.BytesIO, content or b""))


def _read_member(path: str) -> io.BytesIO:
    """A path such as `zip://a.png::pictures.zip`. A table must not make us fetch from the network."""
    if "://" in path.rpartition("::")[2]:
        raise InputError("it lies in a remote archive; download the dataset first")
    with xopen(path, "rb") as file:
        return io.BytesIO(file.read())


def load_files(paths: list[str], cache: Path) -> datasets.Dataset:
    """`datasets` knows a file by its date, so one that was replaced and kept its date gets a cache of its own."""
    home = cache / "tables" / xxhash.xxh3_64_hexdigest(os.fsencode("\0".join(paths)))
    folder = home / stamp_files(paths)
    for stale in set(home.glob("*")) - {folder}:
        shutil.rmtree(stale, ignore_errors=True)
    parts = []
    for builder in ("parquet", "arrow"):
        if files := [path for path in paths if path.lower().endswith(f".{builder}")]:
            with reading(min(files, key=os.path.getsize)):  # a pointer or an empty file is the smallest
                patterns = [glob.escape(path) for path in files]
                parts.append(datasets.load_dataset(builder, data_files=patterns, cache_dir=str(folder), split="train"))
    return parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)


def load_saved(folder: Path) -> dict[str, datasets.Dataset]:
    """What `save_to_disk` wrote."""
    with reading(str(next(folder.glob("*.json")))):
        saved = datasets.load_from_disk(str(folder))
    return saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}


def read_table(
    table: datasets.Dataset, origins: list[str], config: DataConfig, needed: bool, declared: dict[str, list[str]]
) -> tuple[TableRows, np.ndarray, list[str]]:
    """The pictures, their labels and the classes' names. `declared` has the names that a dataset's card gives."""
    table, features = table.with_format(None), table.features
    candidates = [name for name in _image_columns(features) if name != config.condition_column]
    image_column = pick_column(features, "image", config.image_column, candidates)
    rows = _rows_of(table, image_column, origins)
    named = declared | {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
    named = {name: names for name, names in named.items() if name in features}
    column, names = _find_classes(table, config.label_column, image_column, needed, named)
    values = table.with_format("arrow")[column][:].to_pylist() if column else [None] * len(rows)
    if column in named and not any(isinstance(value, str) for value in values):
        labels = np.array([-1 if value is None else max(-1, value) for value in values], dtype=np.int64)
    else:
        labels = number_labels((None if value is None else str(value) for value in values), names)
    return rows, labels, names


def condition_rows(table: datasets.Dataset, origins: list[str], config: DataConfig) -> TableRows | None:
    if config.condition_column is None:
        return None
    column = pick_column(table.features, "condition", config.condition_column, [])
    return _rows_of(table.with_format(None), column, origins)


def _rows_of(table: datasets.Dataset, column: str, origins: list[str]) -> TableRows:
    rows = table.select_columns(column)
    if _array_rank(table.features[column]) < 2:
        try:
            rows = rows.cast_column(column, UNDECODED)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InputError(f"the column {column} does not hold pictures") from error
    return TableRows(rows if column == "image" else rows.rename_column(column, "image"), origins)


def _array_rank(kind: Any) -> int:
    """Of an array or of nested lists of numbers; 0 for anything else."""
    depth = 0
    while hasattr(kind, "feature"):
        kind, depth = kind.feature, depth + 1
    is_number = str(getattr(kind, "dtype", "")).startswith(("int", "uint", "float", "double", "bool"))
    return (depth + len(getattr(kind, "shape", ()))) * is_number


def _image_columns(features: dict[str, Any]) -> list[str]:
    """Typed as pictures; or else stored as pictures are, in a file that lost the type; or else arrays."""
    typed = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
    stored = [
        name
        for name, kind in features.items()
        if (isinstance(kind, dict) and "bytes" in kind) or "binary" in getattr(kind, "dtype", "")
    ]
    return typed or stored or [name for name, kind in features.items() if _array_rank(kind) >= 2]


def _find_classes(
    table: datasets.Dataset, asked: str | None, image_column: str, needed: bool, named: dict[str, list[str]]
) -> tuple[str | None, list[str]]:
    features = table.features
    candidates = list(named) or [
        name
        for name, kind in features.items()
        if name != image_column
        and isinstance(kind, datasets.Value)
        and any(word in kind.dtype for word in ("int", "string", "bool"))
    ]
    if not (asked or len(candidates) == 1 or (needed and candidates)):
        return None, []
    column = pick_column(features, "label", asked, candidates)
    if column in named:
        return column, named[column]
    if not isinstance(features[column], datasets.Value):
        raise InputError(f"the column {column} does not hold one class for each picture")
    values = sorted(value for value in table.unique(column) if value is not None)
    if len(values) <= MAX_CLASSES and (asked or len(values) < len(table)):
        return column, [str(value) for value in values]
    if needed or asked:
        raise InputError(f"the column {column} has {len(values)} different values, too many to be classes")
    return None, []
