"""Reads data that a Python caller hands over: a `datasets` table or stream, a torch Dataset, a list or an array."""

import io
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Integral
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from ..config.data import DataConfig
from ..config.options import CHANNEL_COUNTS
from ..errors import InputError, flag
from ..runtime.progress import progress_bar
from ..runtime.storage import cache_root
from .files import Record
from .labels import as_label, pick_column, pick_labels, sort_labels
from .rows import Row, Rows, Source, number_labels


class GivenData:
    """A caller's dataset, or a mapping of splits. Each split is read once, however often it is opened."""

    def __init__(self, dataset: Any) -> None:
        self.splits = dict(dataset) if isinstance(dataset, Mapping) else {"train": dataset}
        self._read: dict[str, tuple[Rows, Rows, list[Record]]] = {}

    def open(self, split: str, config: DataConfig, needs_labels: bool) -> Source:
        import datasets  # slow to import, and folders of pictures do without it

        from .tables import read_table

        dataset = self.splits[split]
        if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
            return read_table(dataset, config, needs_labels)
        features = (dataset.features or {}) if isinstance(dataset, datasets.Dataset | datasets.IterableDataset) else {}
        for column, kind in features.items():
            if isinstance(kind, datasets.Image) and isinstance(dataset, datasets.IterableDataset):
                dataset = dataset.cast_column(column, datasets.Image(decode=False))  # a JPEG is smaller than its pixels
        if split not in self._read:
            self._read[split] = _spool(dataset, config)
        rows, conditions, records = self._read[split]
        named = {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
        column = config.label_column or (next(iter(named)) if len(named) == 1 else None)
        names = named.get(column) or getattr(dataset, "classes", None) or []  # `classes` is torchvision's
        return Source(rows, *_classes(records, column, names, needs_labels), conditions or None)


class _Spool:
    """Keeps pictures in a nameless file, since a stream can be read only once and a transform may be random."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.digest = xxhash.xxh3_128()
        self.lock = Lock()

    def __del__(self) -> None:
        self.file.close()

    def add(self, picture: Any) -> Callable[[], Any]:
        """Write a picture, and return a function that reads it back."""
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
    """Return a picture's bytes, all else that describes it, and a function that makes it again from the bytes."""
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
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
        return (dataset[index] for index in range(len(dataset)))
    if not isinstance(dataset, Iterable):
        raise InputError(f"dataset is a {type(dataset).__name__}, which holds no series of pictures")
    return dataset


def _split_example(example: Any, config: DataConfig) -> tuple[list[Any], Record]:
    """Separate an example's picture and condition from its single values, any of which may be its class."""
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


def _single_values(columns: Record) -> Record:
    values = {name: value.item() if getattr(value, "ndim", None) == 0 else value for name, value in columns.items()}
    return {name: value for name, value in values.items() if isinstance(value, str | Integral)}


def _spool(dataset: Any, config: DataConfig) -> tuple[Rows, Rows, list[Record]]:
    """Read a dataset once, and return its pictures, its conditions and each example's other values."""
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
    targets, conditions = (Rows.of(side, spool.digest.hexdigest()) for side in rows)
    return targets, conditions, records


def _classes(records: list[Record], column: str | None, names: list[Any], needed: bool) -> tuple[np.ndarray, list[str]]:
    """Return the labels and the class names. Labels that are all positions in `names` get those names."""
    labels = (pick_labels(records, column, needed) if any(records) else None) or [None] * len(records)
    positions = [str(position) for position in range(len(names))]
    if names and {*labels} <= {*positions, "-1", None}:
        return number_labels(labels, positions), [str(as_label(name)) for name in names]
    names = sort_labels({label for label in labels if label})
    return number_labels(labels, names), names
