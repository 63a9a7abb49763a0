"""Pictures decoded once, in parallel, into a memory-mapped file."""

import json
import math
import os
import shutil
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import xxhash
from filelock import FileLock
from PIL import UnidentifiedImageError
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import InputError, first_line
from ..images import from_pixels, open_picture, read_pixels, upright_size
from ..storage import cache_root, new_cache_folder
from .config import DataConfig
from .sources import Source

CACHE_VERSION = 1
MAX_KEPT_SIDE, DEFAULT_SIDE = 256, 64
SURVEYED, USUAL_SHARE = 256, 0.9
RANDOM_CROP_ASPECT = 2.0  # how much longer than the crop a stored picture may be
MAX_THREADS, ROWS_PER_TASK = 8, 8


@dataclass(frozen=True)
class Pictures:
    """Row i holds a picture of extents[i] = (height, width), which is `size` unless crops are random."""

    rows: np.ndarray  # (N, values), unsigned
    extents: np.ndarray
    labels: np.ndarray
    size: tuple[int, int]
    stored_channels: int
    channels: int
    digest: str  # of the decoded content, so it survives moving and touching the files
    damaged: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, *self.size

    def pixels(self, indices: np.ndarray, positions: np.ndarray | None = None) -> Tensor:
        """Unsigned (B, H, W, C); `positions` in [0, 1) place each crop, centred by default."""
        rows, (height, width) = self.rows[indices], self.size
        if rows.shape[1] == height * width * self.stored_channels:
            pixels = rows.reshape(-1, height, width, self.stored_channels)
        else:
            extents = self.extents[indices]
            corners = ((extents - self.size + 1) * (0.5 if positions is None else positions[:, None])).astype(int)
            pixels = np.stack(
                [
                    row[: h * w * self.stored_channels].reshape(h, w, -1)[top : top + height, left : left + width]
                    for row, (h, w), (top, left) in zip(rows, extents, corners)
                ]
            )
        return torch.from_numpy(np.ascontiguousarray(pixels[..., : self.channels]))

    def batch(self, indices: np.ndarray) -> Tensor:
        return from_pixels(self.pixels(indices))


def usual_size(source: Source) -> tuple[tuple[int, int] | None, int]:
    """From a sample of headers: the size that nearly all pictures share, if any, and the median short side."""
    sizes = []
    for batch in source.spread(SURVEYED).batches(ROWS_PER_TASK):
        for _, file in batch:
            with suppress(Exception), open_picture(file) as image:  # decoding reports the damaged
                sizes.append(upright_size(image))
    if not sizes:
        return None, DEFAULT_SIDE
    size, count = Counter(sizes).most_common(1)[0]
    return size if count >= USUAL_SHARE * len(sizes) else None, statistics.median_low(map(min, sizes))


def choose_size(source: Source, config: DataConfig) -> tuple[int, int]:
    if config.size:
        return config.size
    size, short_side = usual_size(source)
    if size and max(size) <= MAX_KEPT_SIDE:
        return size
    side = min(DEFAULT_SIDE, max(8, short_side // 8 * 8))
    return side, side


def prepare(source: Source, config: DataConfig, size: tuple[int, int], channels: int | None) -> Pictures:
    """The decoded pictures, from the cache while no file has changed. `channels` None: grey if all are."""
    aspect = 1.0 if config.center_crop else RANDOM_CROP_ASPECT
    # Grey data has one cache and one digest, whether its single channel was asked for or found.
    layout = _Layout(size, 4 if channels == 4 else 3, aspect, bool(config.preserve_input_precision))
    index, rows, extents = _cached(source, layout, config)
    if channels == 1 and not index["grey"]:
        layout = replace(layout, channels=1)
        index, rows, extents = _cached(source, layout, config)
    damaged = [message for _, message in index["damaged"]]
    _check_damage(damaged, len(source), config.skip_damaged)
    labels = np.delete(source.labels, [row for row, _ in index["damaged"]])
    channels = channels or (1 if index["grey"] else 3)
    return Pictures(rows, extents, labels, size, layout.channels, channels, index["digest"], damaged)


@dataclass(frozen=True)
class _Layout:
    size: tuple[int, int]
    channels: int
    aspect: float
    deep: bool

    @property
    def row_type(self) -> np.dtype:
        return np.dtype(
            (np.uint16 if self.deep else np.uint8, (int(math.prod(self.size) * self.aspect) * self.channels,))
        )

    def decode(self, rows: list[tuple[str, str | IO[bytes]]]) -> list[np.ndarray | str]:
        """For each row its pixels, or what is wrong with it."""
        results: list[np.ndarray | str] = []
        for name, file in rows:
            try:
                results.append(read_pixels(file, self.size, self.channels, self.aspect, self.deep))
            except UnidentifiedImageError:
                results.append(f"{name}: not in a format that can be read (convert HEIC and JPEG XL first)")
            except Exception as error:  # each of Pillow's decoders fails in its own way
                results.append(f"{name}: {first_line(error)}")
        return results


def _cached(source: Source, layout: _Layout, config: DataConfig) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    root = cache_root(config.cache_dir) / "pictures"
    folder = root / xxhash.xxh3_64_hexdigest(os.fsencode(f"{CACHE_VERSION} {source.location} {layout}"))
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        stamp = source.stamp()
        if (opened := _open(folder, stamp, layout)) is None:
            with new_cache_folder(folder) as staging:
                index = _decode_all(source, layout, staging, config)
                (staging / "index.json").write_text(json.dumps(index | {"stamp": stamp}))
            opened = _open(folder, stamp, layout)
    if opened is None:
        raise InputError(f"the picture cache in {folder} cannot be read back; choose another --cache_dir")
    return opened


def _open(folder: Path, stamp: str, layout: _Layout) -> tuple[dict[str, Any], np.ndarray, np.ndarray] | None:
    with suppress(OSError, ValueError, EOFError):
        index = json.loads((folder / "index.json").read_text())
        extents = np.load(folder / "extents.npy")
        rows = np.memmap(folder / "pixels.bin", layout.row_type, "r", shape=len(extents))
        if index["stamp"] == stamp:
            return index, rows, extents
    return None


def _decode_all(source: Source, layout: _Layout, folder: Path, config: DataConfig) -> dict[str, Any]:
    row_bytes = layout.row_type.itemsize
    if len(source) * row_bytes > shutil.disk_usage(folder).free:
        raise InputError(
            f"the decoded pictures need {len(source) * row_bytes / 1e9:.1f} GB, more than is free in "
            f"{folder.parent}; lower --resolution or choose another --cache_dir"
        )
    threads = config.dataloader_num_workers or min(MAX_THREADS, os.cpu_count() or 1)
    extents, kept = np.empty((len(source), 2), np.int32), 0
    digest, grey, damaged = xxhash.xxh3_128(), True, list[tuple[int, str]]()
    with (
        ThreadPoolExecutor(threads) as pool,
        (folder / "pixels.bin").open("wb") as file,
        tqdm(total=len(source), desc="Decoding", unit=" pictures", delay=1, leave=False) as progress,
    ):
        for batch in source.batches(4 * threads * ROWS_PER_TASK):
            tasks = [batch[start : start + ROWS_PER_TASK] for start in range(0, len(batch), ROWS_PER_TASK)]
            for pixels in (result for results in pool.map(layout.decode, tasks) for result in results):
                if isinstance(pixels, str):
                    damaged.append((kept + len(damaged), pixels))
                    continue
                grey = grey and bool((pixels == pixels[..., :1]).all())
                extents[kept], kept = pixels.shape[:2], kept + 1
                content = pixels.tobytes()
                digest.update(content)
                file.write(content.ljust(row_bytes, b"\0"))
            progress.update(len(batch))
            _check_damage([message for _, message in damaged], len(source), config.skip_damaged)
    np.save(folder / "extents.npy", extents[:kept])
    return {"digest": digest.hexdigest(), "grey": grey, "damaged": damaged}


def _check_damage(damaged: list[str], total: int, skip: bool | None) -> None:
    if damaged and (not skip or len(damaged) == total):
        way_out = "No picture can be read" if skip else "Mend or remove such files, or pass --skip_damaged"
        raise InputError(f"cannot read {'; '.join(damaged[:5])}. {way_out}")
