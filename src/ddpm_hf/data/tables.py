"""Reads pictures from a column of a `datasets` table, where they are encoded, named by path, or arrays."""

import glob
import io
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import datasets
import numpy as np
import pyarrow.parquet
import xxhash
from datasets.utils.file_utils import xopen
from datasets.utils.py_utils import temporary_assignment

from ..config.data import DataConfig
from ..errors import InputError
from ..runtime.storage import cache_root
from .archives import Archive, reading
from .labels import LABEL_COLUMNS, MAX_CLASSES, are_classes, pick_column
from .rows import Row, Rows, Source, number_labels, stamp_files

OPEN_ARCHIVES = 16
ROWS_AT_ONCE = 64


def load_files(paths: list[str], cache: Path) -> datasets.Dataset:
    """Load parquet and arrow files. `datasets` knows a file by its date alone, so each version gets its own cache."""
    home = cache / "tables" / xxhash.xxh3_64_hexdigest(os.fsencode("\0".join(paths)))
    folder = home / stamp_files(paths)
    for stale in set(home.glob("*")) - {folder}:
        shutil.rmtree(stale, ignore_errors=True)
    parts = []
    for builder in ("parquet", "arrow"):
        if files := [path for path in paths if path.lower().endswith(f".{builder}")]:
            with (
                reading(min(files, key=os.path.getsize)),  # a pointer or an empty file is the smallest
                temporary_assignment(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # local data asks no host
            ):
                patterns = [glob.escape(path) for path in files]
                parts.append(datasets.load_dataset(builder, data_files=patterns, cache_dir=str(folder), split="train"))
    return parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)


def count_pictures(path: Path) -> int:
    """Return the rows of a table that has a column of pictures, and 0 for any other or one that cannot be read."""
    try:
        if path.suffix.lower() == ".parquet":
            rows, schema = pyarrow.parquet.read_metadata(path).num_rows, pyarrow.parquet.read_schema(path)
        else:
            table = datasets.table.MemoryMappedTable.from_file(str(path))
            rows, schema = len(table), table.schema
    except (OSError, pyarrow.ArrowException):
        return 0
    return rows if _image_columns(datasets.Features.from_arrow_schema(schema)) else 0


def load_saved(folder: Path) -> dict[str, datasets.Dataset]:
    """Load the splits that `save_to_disk` wrote."""
    with reading(str(next(folder.glob("*.json")))):
        saved = datasets.load_from_disk(str(folder))
    return saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}


def read_table(
    table: datasets.Dataset,
    config: DataConfig,
    needs_labels: bool,
    origins: Sequence[str] = (),
    class_names: dict[str, list[str]] | None = None,
) -> Source:
    """Find a table's pictures, labels and conditions. `origins` are its files; `class_names` come from a card."""
    features = table.features
    candidates = [name for name in _image_columns(features) if name != config.condition_column]
    image_column = pick_column(features, "image", config.image_column, candidates)
    rows, conditions = _rows_of(table, image_column, origins, config), None
    if config.condition_column:
        conditions = _rows_of(table, pick_column(features, "condition", config.condition_column, []), origins, config)
    named = {name: names for name, names in (class_names or {}).items() if name in features}
    named |= {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
    column, names = _find_classes(table, config.label_column, image_column, needs_labels, named)
    values = table.with_format("arrow")[column][:].to_pylist() if column else [None] * len(rows)
    if column in named and not any(isinstance(value, str) for value in values):
        labels = np.array([-1 if value is None else max(-1, value) for value in values], dtype=np.int64)
    else:
        labels = number_labels((None if value is None else str(value) for value in values), names)
    return Source(rows, labels, names, conditions)


def _rows_of(table: datasets.Dataset, column: str, origins: Sequence[str], config: DataConfig) -> Rows:
    table = table.with_format(None).select_columns(column)
    is_encoded = _array_rank(table.features[column]) < 2
    try:
        table = table.cast_column(column, datasets.Image(decode=False)) if is_encoded else table.with_format("numpy")
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"the column {column} does not hold pictures") from error
    open_archive = lru_cache(OPEN_ARCHIVES)(partial(Archive, cache=cache_root(config.cache_dir)))

    def fetch(indices: list[int]) -> Iterator[Row]:
        batches = table.select(indices, keep_in_memory=True).iter(ROWS_AT_ONCE)
        for index, cell in zip(indices, (cell for batch in batches for cell in batch[column])):
            name = f"row {index}"
            yield _encoded_row(name, cell, open_archive) if is_encoded else Row(name, partial(np.asarray, cell))

    def files() -> Iterator[str]:
        yield from origins
        yield from (entry["filename"] for entry in table.cache_files)
        for chunk in table.data.column(column).chunks if is_encoded else ():
            paths = chunk.field("path").filter(chunk.field("bytes").is_null()).to_pylist()
            yield from (path.rpartition("::")[2] for path in paths if path)

    return Rows(fetch, np.arange(len(table)), table._fingerprint, files)


def _encoded_row(name: str, cell: dict[str, Any] | None, open_archive: Callable[[str], Archive]) -> Row:
    path, content = (cell["path"], cell["bytes"]) if cell else (None, None)
    if content is None and path:
        return Row(path, partial(_open_member, path, open_archive) if "::" in path else partial(str, path))
    return Row(f"{name} ({path})" if path else name, partial(io.BytesIO, content or b""))


def _open_member(path: str, open_archive: Callable[[str], Archive]) -> IO[bytes]:
    """Open a path such as `zip://a.png::pictures.zip`. A table must not make us fetch from the network."""
    member, _, container = path.rpartition("::")
    if "://" in container:
        raise InputError("it lies in a remote archive; download the dataset first")
    name = member.removeprefix("zip://")
    if name != member and name in (archive := open_archive(container)).members:
        return archive.open(name)  # `xopen` would list the whole zip again for each picture
    with xopen(path, "rb") as file:
        return io.BytesIO(file.read())


def _array_rank(kind: Any) -> int:
    """Count the axes of an array or of nested lists of numbers. Any other feature has 0."""
    depth = 0
    while hasattr(kind, "feature"):
        kind, depth = kind.feature, depth + 1
    is_number = str(getattr(kind, "dtype", "")).startswith(("int", "uint", "float", "double", "bool"))
    return (depth + len(getattr(kind, "shape", ()))) * is_number


def _holds_bytes(kind: Any) -> bool:
    return (isinstance(kind, dict) and "bytes" in kind) or "binary" in getattr(kind, "dtype", "")


def _image_columns(features: dict[str, Any]) -> list[str]:
    """List the columns that are typed as pictures; or else those that are stored like pictures; or else arrays."""
    typed = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
    stored = [name for name, kind in features.items() if _holds_bytes(kind)]
    return typed or stored or [name for name, kind in features.items() if _array_rank(kind) >= 2]


def _find_classes(
    table: datasets.Dataset, asked: str | None, image_column: str, needed: bool, named: dict[str, list[str]]
) -> tuple[str | None, list[str]]:
    features = table.features
    types = {name: kind.dtype for name, kind in features.items() if isinstance(kind, datasets.Value)}
    discrete = [name for name, dtype in types.items() if name != image_column and re.search("int|string|bool", dtype)]
    usual = [name for name in discrete if name.rpartition(".")[2].lower() in LABEL_COLUMNS]
    candidates = list(named) or usual or discrete
    if not (asked or len(candidates) == 1 or (needed and candidates)):
        return None, []
    column = pick_column(features, "label", asked, candidates)
    if column in named:
        return column, named[column]
    if column not in types:
        raise InputError(f"the column {column} does not hold one class for each picture")
    if not are_classes(column, table.with_format("arrow")[column][:].to_pylist(), bool(asked), needed):
        return None, []
    values = sorted(value for value in table.unique(column) if value is not None)
    if len(values) <= MAX_CLASSES and (asked or len(values) < len(table)):
        return column, [str(value) for value in values]
    if needed or asked:
        raise InputError(f"the column {column} has {len(values)} different values, too many to be classes")
    return None, []
