"""Data that a Python caller hands over: a `datasets` table or stream, a torch Dataset, a list or an array."""

import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from ..errors import InputError, flag
from ..runtime.choices import CHANNEL_COUNTS
from ..runtime.progress import progress_bar
from ..runtime.storage import cache_root
from .config import DataConfig
from .metadata import as_label, pick_column, pick_labels, sort_labels
from .rows import Row, Source, number_labels
from .tables import UNDECODED, condition_rows, read_table

NAME = "the given dataset"


@dataclass(frozen=True)
class _SpooledRows:
    rows: Sequence[Row]
    digest: str  # of their content

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def select(self, indices: np.ndarray) -> "_SpooledRows":
        return _SpooledRows([self.rows[index] for index in indices], self.digest)

    def files(self) -> Iterable[str]:
        return ()

    def identity(self) -> str:
        return self.digest


class _Spool:
    """Pictures in a nameless file, since a stream can be read only once and a transform may be random."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.digest = xxhash.xxh3_128()
        self.lock = Lock()

    def __del__(self) -> None:
        self.file.close()

    def add(self, picture: Any) -> Callable[[], Any]:
        """Returns what reads it back."""
        content, about, restore = _flatten(picture)
        self.digest.update(f"{len(content)} {about}".encode())
        self.digest.update(content)
        start = self.file.tell()
        self.file.write(content)
        return partial(self._read, start, len(content), restore)

    def _read(self, start: int, size: int, restore: Callable[[bytes], Any]) -> Any:
        with self.lock:
            self.file.seek(start)
            content = self.file.read(size)
        return restore(content)


def _flatten(picture: Any) -> tuple[bytes, object, Callable[[bytes], Any]]:
    """A picture's bytes, all else that describes it, and how to make it again from the bytes."""
    if isinstance(picture, Mapping):  # as `datasets` stores one
        picture = picture["bytes"] or picture["path"]
    if isinstance(picture, str | os.PathLike):
        picture = Path(picture).expanduser().read_bytes()
    if isinstance(picture, bytes):
        return picture, "", io.BytesIO
    if isinstance(picture, Image.Image):
        if picture.mode in ("P", "PA"):
            picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
        content = picture.tobytes()
        about = picture.mode, picture.size, dict(picture.info)
        return content, about, partial(_restore_image, *about)
    if isinstance(picture, torch.Tensor):
        picture = (picture.float() if picture.dtype == torch.bfloat16 else picture).numpy(force=True)
    array = np.asarray(picture)
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif":
        raise InputError(f"it holds a {type(picture).__name__} of shape {array.shape}, which is no picture")
    layout = array.shape, array.dtype
    return array.tobytes(), layout, partial(_restore_array, *layout)


def _restore_array(shape: tuple[int, ...], dtype: np.dtype, content: bytes) -> np.ndarray:
    return np.frombuffer(content, dtype).reshape(shape)


def _restore_image(mode: str, size: tuple[int, int], info: dict[Any, Any], content: bytes) -> Image.Image:
    image = Image.frombytes(mode, size, content)
    image.info = info
    return image


def _is_picture(value: Any) -> bool:
    if isinstance(value, Mapping):
        return {"bytes", "path"} <= value.keys()
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], list)
    return isinstance(value, Image.Image | bytes | os.PathLike) or getattr(value, "ndim", 0) >= 2


def _examples(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, str | os.PathLike):
        raise InputError(f"dataset takes the pictures themselves; name a path or a Hub id with {flag('dataset_name')}")
    if isinstance(dataset, DataLoader):
        raise InputError("dataset is a DataLoader, which yields batches; pass its .dataset")
    if isinstance(dataset, np.ndarray | torch.Tensor):
        is_one_picture = dataset.ndim == 3 and dataset.shape[2] in CHANNEL_COUNTS[:2]
        if dataset.ndim not in (3, 4) or is_one_picture:
            shapes = "(N, H, W), (N, H, W, C) or (N, C, H, W)"
            raise InputError(f"dataset has shape {tuple(dataset.shape)}, but an array of pictures is {shapes}")
    if isinstance(dataset, datasets.IterableDataset):
        for column, kind in (dataset.features or {}).items():
            if isinstance(kind, datasets.Image):
                dataset = dataset.cast_column(column, UNDECODED)  # a JPEG is far smaller than its pixels
        return dataset
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
        return (dataset[index] for index in range(len(dataset)))
    if not isinstance(dataset, Iterable):
        raise InputError(f"dataset is a {type(dataset).__name__}, which holds no series of pictures")
    return dataset


def _split_example(example: Any, config: DataConfig) -> tuple[list[Any], dict[str, Any]]:
    """The picture and any condition, and the single values beside them, any of which may be its class."""
    if isinstance(example, tuple):
        return [example[0]], _single_values({"label": example[1]} if len(example) > 1 else {})
    if not isinstance(example, Mapping):
        return [example], {}
    candidates = [name for name, value in example.items() if _is_picture(value) and name != config.condition_column]
    columns = [pick_column(example, "image", config.image_column, candidates)]
    if config.condition_column:
        columns.append(pick_column(example, "condition", config.condition_column, []))
    others = {name: value for name, value in example.items() if name not in columns}
    return [example[column] for column in columns], _single_values(others)


def _single_values(columns: dict[str, Any]) -> dict[str, Any]:
    values = {name: value.item() if getattr(value, "ndim", None) == 0 else value for name, value in columns.items()}
    return {name: value for name, value in values.items() if isinstance(value, str | Integral)}


class _Spooled(NamedTuple):
    rows: _SpooledRows
    conditions: _SpooledRows | None
    records: list[dict[str, Any]]


class GivenData:
    """Each split is read once, however often it is opened."""

    def __init__(self, dataset: Any) -> None:
        self.splits = dict(dataset) if isinstance(dataset, Mapping) else {"train": dataset}
        self._read: dict[str, _Spooled] = {}

    def open(self, split: str, config: DataConfig, needs_labels: bool) -> Source:
        dataset = self.splits[split]
        rows: Any
        conditions: Any
        if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
            rows, labels, names = read_table(dataset, [], config, needs_labels, {})
            conditions = condition_rows(dataset, [], config)
        else:
            if split not in self._read:
                self._read[split] = _spool(dataset, config)
            rows, conditions, records = self._read[split]
            labels, names = _classes(dataset, records, config.label_column, needs_labels)
        return Source(NAME, f"given:{rows.identity()}", split, rows, labels, names, condition_rows=conditions)


def _spool(dataset: Any, config: DataConfig) -> _Spooled:
    spool = _Spool(cache_root(config.cache_dir))
    rows: tuple[list[Row], list[Row]] = [], []
    records = []
    for number, example in enumerate(progress_bar("Reading", None, iterable=_examples(dataset), unit=" pictures")):
        pictures, record = _split_example(example, config)
        try:
            for side, picture in zip(rows, pictures):
                side.append(Row(f"item {number}", spool.add(picture)))
        except (ValueError, FileNotFoundError) as error:
            raise InputError(f"cannot read item {number} of the dataset: {error}") from error
        records.append(record)
    targets, conditions = (_SpooledRows(side, spool.digest.hexdigest()) for side in rows)
    return _Spooled(targets, conditions or None, records)


def _classes(
    dataset: Any, records: list[dict[str, Any]], asked: str | None, needed: bool
) -> tuple[np.ndarray, list[str]]:
    """Numbers get the names of a `ClassLabel` feature, or of a `classes` attribute as in torchvision."""
    features = getattr(dataset, "features", None) if type(dataset).__module__.startswith("datasets.") else None
    named = {name: kind.names for name, kind in (features or {}).items() if isinstance(kind, datasets.ClassLabel)}
    column = asked or (next(iter(named)) if len(named) == 1 else None)
    labels = (pick_labels(records, column, needed) if any(records) else None) or [None] * len(records)
    names = named.get(column) or getattr(dataset, "classes", None) or []
    positions = [str(position) for position in range(len(names))]
    if names and {*labels} <= {*positions, "-1", None}:
        return number_labels(labels, positions), [str(as_label(name)) for name in names]
    names = sort_labels({label for label in labels if label})
    return number_labels(labels, names), names
