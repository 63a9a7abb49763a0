"""A folder or a dataset, as one `datasets.Dataset` of undecoded pictures with their classes."""

import glob
import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import datasets
import numpy as np
import xxhash

from ..errors import InputError, first_line
from .config import DataConfig
from .folders import HELD_OUT_SPLITS, PICTURE_SUFFIXES, class_depth, folder_classes, list_folder

MAX_CLASSES = 25_000
UNDECODED = datasets.Image(decode=False)
FILE_BUILDERS = {".parquet": "parquet", ".arrow": "arrow", ".tar": "webdataset"}


@dataclass(frozen=True)
class Source:
    name: str  # for messages: a Hub id, or the last part of a path, which is never published
    location: str
    split: str
    rows: datasets.Dataset  # one column, "image"
    labels: np.ndarray  # indices into class_names; -1 for none
    class_names: list[str]
    hub_id: str | None = None
    held_out: "Source | None" = None
    passed_over: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def spread(self, count: int) -> "Source":
        """At most `count` rows, evenly spaced, because data is often sorted by class."""
        return self._select(np.unique(np.linspace(0, len(self) - 1, count).astype(int)), f"spread {count}")

    def head(self, count: int) -> "Source":
        """The first `count` rows, unless the data is sorted by class and they would not stand for it."""
        if count >= len(self):
            return self
        is_sorted = self.labels[0] != self.labels[-1] and (np.diff(self.labels) >= 0).all()
        return self.spread(count) if is_sorted else self._select(np.arange(count), f"head {count}")

    def _select(self, picked: np.ndarray, name: str) -> "Source":
        rows = self.rows.select(picked, keep_in_memory=True)
        return replace(self, rows=rows, labels=self.labels[picked], location=f"{self.location}:{name}")

    def batches(self, size: int) -> Iterator[list[tuple[str, str | IO[bytes]]]]:
        """Rows as (what to call it in a message, what to open)."""
        for number, batch in enumerate(self.rows.iter(size)):
            yield [_openable(cell, number * size + i) for i, cell in enumerate(batch["image"])]

    def stamp(self) -> str:
        """Changes whenever a file behind the rows does."""
        digest = xxhash.xxh3_128(self.rows._fingerprint.encode())
        for path in self.files():
            if os.path.exists(path):
                status = os.stat(path)
                digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"))
        return digest.hexdigest()

    def files(self) -> Iterator[str]:
        """Those that the rows are read from."""
        yield from (entry["filename"] for entry in self.rows.cache_files)
        for chunk in self.rows.data.column("image").chunks:
            yield from filter(None, chunk.field("path").filter(chunk.field("bytes").is_null()).to_pylist())


def _openable(cell: dict[str, Any] | None, row: int) -> tuple[str, str | IO[bytes]]:
    path, content = (cell["path"], cell["bytes"]) if cell else (None, None)
    if content is None and path:
        return path, path
    return f"row {row}" + (f" ({path})" if path else ""), io.BytesIO(content or b"")


def open_source(
    config: DataConfig,
    need_labels: bool = False,
    prefer: Sequence[str] = ("train",),
    ignored: Sequence[str] = (),
    knows_classes: bool = False,
) -> Source:
    """`prefer` lists the splits to look for when the config names none; `ignored` names files in a folder.

    With `knows_classes` the labels are used if there are any, so a choice among columns is not left open.
    """
    path = Path(config.dataset_name or config.train_data_dir or "").expanduser()
    is_folder = config.dataset_name is None or (path.is_dir() and not _holds_tables(path))
    source = (
        _open_folder(path, config, prefer, ignored)
        if is_folder
        else _open_dataset(path, config, need_labels or knows_classes, prefer)
    )
    if need_labels and not source.class_names:
        raise InputError(f"{source.name} has no classes: they come from a label column or one folder for each")
    if config.dataset_name is not None and config.train_data_dir is not None:
        source.notes.append("--train_data_dir is not used, because --dataset_name is given")
    return source


def _choose_splits(names: Sequence[str], asked: str | None, prefer: Sequence[str]) -> tuple[str, str | None]:
    """The split to read, and the one to measure held-out loss on."""
    split = asked or next((name for name in prefer if name in names), names[0] if len(names) == 1 else None)
    if split not in names:
        problem = f"there is no split {asked!r}" if asked else "there is no train split"
        raise InputError(f"{problem}; choose one of {', '.join(names)} with --split")
    return str(split), next((name for name in HELD_OUT_SPLITS if name in names and name != split), None)


def _number(values: Sequence[Any], names: list[str]) -> np.ndarray:
    index = {name: number for number, name in enumerate(names)}
    return np.array([-1 if value is None else index.get(str(value), -1) for value in values], dtype=np.int64)


def _open_folder(root: Path, config: DataConfig, prefer: Sequence[str], ignored: Sequence[str]) -> Source:
    listing = list_folder(root, ignored)
    split, held_out = _choose_splits(list(listing.splits), config.split, prefer)
    depth = class_depth(listing.splits[split])
    class_names = sorted({name for name in folder_classes(listing.splits[split], depth) if name})
    root = root.resolve()

    def part(split: str) -> Source:
        names = listing.splits[split]
        cells = [_cell(os.path.join(root, name)) for name in names]
        rows = datasets.Dataset.from_dict({"image": cells}).cast_column("image", UNDECODED)
        labels = _number(folder_classes(names, depth), class_names)
        return Source(root.name, f"{root}:{split}", split, rows, labels, class_names)

    sizes = ", ".join(f"{name} ({len(files)})" for name, files in listing.splits.items())
    notes = [f"the top folders are splits: {sizes}; reading {split}"] if listing.has_split_folders else []
    return replace(
        part(split), held_out=part(held_out) if held_out else None, passed_over=listing.passed_over, notes=notes
    )


def _cell(path: str) -> dict[str, Any]:
    try:
        return {"path": path.encode().decode(), "bytes": None}
    except UnicodeEncodeError:  # Arrow holds only UTF-8 names, so such a file travels as its content
        return {"path": ascii(path), "bytes": Path(path).read_bytes()}


def _holds_tables(folder: Path) -> bool:
    """A stray archive or metadata table among pictures does not make their folder a dataset."""
    suffixes = Counter(os.path.splitext(name)[1].lower() for _, _, names in os.walk(folder) for name in names)
    tables, pictures = (sum(suffixes[suffix] for suffix in kind) for kind in (FILE_BUILDERS, PICTURE_SUFFIXES))
    return tables >= max(1, pictures)


def _load(path: Path, config: DataConfig) -> dict[str, datasets.Dataset]:
    name, cache_dir = str(config.dataset_name), config.cache_dir and str(config.cache_dir)
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1 or path.suffix in FILE_BUILDERS):
        raise InputError(f"the dataset {name} does not exist")
    if path.is_file() and path.suffix not in FILE_BUILDERS:
        raise InputError(f"{name} is not a dataset file ({', '.join(FILE_BUILDERS)}); for pictures name a folder")
    try:
        if path.is_file():
            return datasets.load_dataset(
                FILE_BUILDERS[path.suffix], data_files=glob.escape(str(path)), cache_dir=cache_dir
            )
        if (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(str(path))
        if (path / "state.json").exists():
            return {"train": datasets.load_from_disk(str(path))}
        return datasets.load_dataset(
            str(path) if path.exists() else name, config.dataset_config_name, cache_dir=cache_dir
        )
    except Exception as error:  # `datasets` has no common base for what it raises
        origin = "" if path.exists() else " from the Hub, and no folder has that name"
        raise InputError(f"cannot load the dataset {name}{origin}: {first_line(error.__cause__ or error)}") from error


def _open_dataset(path: Path, config: DataConfig, need_labels: bool, prefer: Sequence[str]) -> Source:
    splits = _load(path, config)
    split, held_out = _choose_splits(list(splits), config.split, prefer)
    if not len(splits[split]):
        raise InputError(f"the split {split} of {config.dataset_name} is empty")
    features = splits[split].features
    image_column = _pick_column(features, "image", config.image_column, _image_columns(features))
    label_column, class_names = _find_classes(splits[split], config.label_column, image_column, need_labels)
    hub_id = None if path.exists() else str(config.dataset_name)

    def part(split: str) -> Source:
        table = splits[split].with_format(None)
        try:
            rows = table.select_columns(image_column).cast_column(image_column, UNDECODED)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InputError(f"the column {image_column} does not hold pictures") from error
        values = table.with_format("arrow")[label_column][:].to_pylist() if label_column else [None] * len(rows)
        if isinstance(features.get(label_column), datasets.ClassLabel):
            values = [None if value is None or value < 0 else class_names[value] for value in values]
        return Source(
            hub_id or path.resolve().name,
            f"{hub_id or path.resolve()}:{config.dataset_config_name}:{split}:{image_column}",
            split,
            rows if image_column == "image" else rows.rename_column(image_column, "image"),
            _number(values, class_names),
            class_names,
            hub_id,
        )

    return replace(part(split), held_out=part(held_out) if held_out and len(splits[held_out]) else None)


def _pick_column(features: dict[str, Any], role: str, asked: str | None, candidates: list[str]) -> str:
    if asked in features or (asked is None and len(candidates) == 1):
        return asked or candidates[0]
    problem = f"there is no column {asked!r}" if asked else f"found {len(candidates)} {role} columns"
    raise InputError(f"{problem}; choose one of {', '.join(features)} with --{role}_column")


def _image_columns(features: dict[str, Any]) -> list[str]:
    """Typed as pictures, or else stored as pictures are, in a file that lost the type."""
    typed = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
    return typed or [
        name
        for name, kind in features.items()
        if (isinstance(kind, dict) and "bytes" in kind) or "binary" in getattr(kind, "dtype", "")
    ]


def _find_classes(
    table: datasets.Dataset, asked: str | None, image_column: str, needed: bool
) -> tuple[str | None, list[str]]:
    features = table.features
    candidates = [name for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)] or [
        name
        for name, kind in features.items()
        if name != image_column
        and isinstance(kind, datasets.Value)
        and any(word in kind.dtype for word in ("int", "string", "bool"))
    ]
    if not (asked or len(candidates) == 1 or (needed and candidates)):
        return None, []
    column = _pick_column(features, "label", asked, candidates)
    if isinstance(features[column], datasets.ClassLabel):
        return column, features[column].names
    values = sorted(value for value in table.unique(column) if value is not None)
    if len(values) <= MAX_CLASSES and (asked or len(values) < len(table)):
        return column, [str(value) for value in values]
    if needed:
        raise InputError(f"the column {column} has {len(values)} different values, too many to be classes")
    return None, []
