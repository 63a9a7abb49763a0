"""Pictures decoded once, in parallel, into a memory-mapped file."""

import json
import math
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from filelock import FileLock
from torch import Tensor

from ..config.data import DataConfig
from ..config.options import CHANNEL_COUNTS
from ..errors import InputError, first_line, flag, is_out_of_memory
from ..images import from_pixels
from ..images.decoding import DECODER_ERRORS, count_bands, upright_size
from ..images.ranges import BAND, EVERY_KIND, Ranges, Survey, band_ranges, declared_range, range_of
from ..images.reading import View, read_pixels
from ..runtime.progress import progress_bar
from ..runtime.storage import cache_root, new_cache_folder
from .rows import Row, Source, evenly_spaced

CACHE_VERSION = 3
MAX_KEPT_SIDE = 256
DEFAULT_SIDE = 64
CROP_SIDE = 32  # for an upscaler
RANDOM_CROP_ASPECT = 2.0  # how much longer than the crop a stored picture may be
MAX_THREADS = 8
ROWS_PER_TASK = 8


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
    damaged: dict[int, str]  # what is wrong with each, by its place among the source's rows
    hashes: np.ndarray  # of each picture's pixels
    ranges: Ranges
    step: int  # that the corners of crops are multiples of

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, *self.size

    @property
    def has_bands(self) -> bool:
        return bool(band_ranges(self.ranges))

    @cached_property
    def distinct(self) -> np.ndarray:
        """The first of each set of exact duplicates, in order."""
        return np.sort(np.unique(self.hashes, return_index=True)[1])

    @property
    def unordered_digest(self) -> str:
        """The same for the same pictures in any order."""
        return xxhash.xxh3_64_hexdigest(np.unique(self.hashes).tobytes())

    def short_hashes(self, indices: np.ndarray) -> list[str]:
        """Return 48 bits of each picture's hash, which are enough to know it again among millions."""
        return [f"{value >> 16:012x}" for value in self.hashes[indices].tolist()]

    def spread(self, count: int) -> "Pictures":
        """Keep at most `count` of them, evenly spaced."""
        if count >= len(self):
            return self
        kept = evenly_spaced(len(self), count)
        parts = {name: getattr(self, name)[kept] for name in ("rows", "extents", "labels", "hashes")}
        return replace(self, digest=f"{self.digest} spread {count}", **parts)

    def pixels(self, indices: np.ndarray, positions: np.ndarray | None = None) -> Tensor:
        """Return unsigned (B, H, W, C). Crops are centred, or placed by `positions`, (B,) or (B, 2) in [0, 1)."""
        height, width = self.size
        if self.rows.shape[1] == height * width * self.stored_channels:
            pixels = self.rows[indices].reshape(-1, height, width, self.stored_channels)
        else:
            places = (self.extents[indices] - self.size) // self.step + 1
            shares = 0.5 if positions is None else positions.reshape(len(indices), -1)
            corners = (places * shares).astype(int) * self.step
            wholes = map(self.whole, indices)
            pixels = np.stack([x[top : top + height, left : left + width] for x, (top, left) in zip(wholes, corners)])
        return torch.from_numpy(np.ascontiguousarray(pixels[..., : self.channels]))

    def whole(self, index: int) -> np.ndarray:
        """Return all that is stored of a picture, as (H, W, C)."""
        height, width = self.extents[index]
        stored = self.rows[index][: height * width * self.stored_channels]
        return stored.reshape(height, width, -1)[..., : self.channels]

    def batch(self, indices: np.ndarray, position: float = 0.5) -> Tensor:
        return from_pixels(self.pixels(indices, np.full(len(indices), position)))

    def views(self) -> list[Callable[[np.ndarray], Tensor]]:
        """Return a reader of the centre crops and, where crops are random, of those at each end."""
        positions = (0.5,) if (self.extents == self.size).all() else (0.5, 0.0, 1 - 1e-6)
        return [partial(self.batch, position=position) for position in positions]


def choose_size(source: Source, config: DataConfig, multiple: int = 4, side: int = DEFAULT_SIDE) -> tuple[int, int]:
    """Return the size that was asked for, or one whose sides are multiples of `multiple`, as the network needs.

    Pictures that are large, or of many sizes, get `side`.
    """
    if config.size:
        return config.size
    if source.pairing and source.pairing.window:
        step = math.lcm(multiple, source.pairing.factor)
        side = min(max(CROP_SIDE, 8 * source.pairing.factor), source.short_side or CROP_SIDE)
        return (max(step, side // step * step),) * 2
    size = source.usual_size
    if size and max(size) <= MAX_KEPT_SIDE:
        is_usable = not any(length % multiple for length in size)
        # If it must be cut anyway, a multiple of 8 lets a network for large pictures have one more level.
        step = multiple if is_usable or min(size) < DEFAULT_SIDE else max(8, multiple)
    else:
        size, step = (min(side, source.short_side or side),) * 2, max(8, multiple)
    height, width = (max(step, length // step * step) for length in size)
    return height, width


def prepare(
    source: Source, config: DataConfig, size: tuple[int, int], channels: int | None, known: Ranges | None = None
) -> Pictures:
    """Decode the pictures, or take them from the cache if no file has changed.

    `channels` None: grey if all are. `known` has the ranges of a model, or of another split, to read these by.
    """
    aspect = 1.0 if config.center_crop or source.view.window else RANDOM_CROP_ASPECT
    given = known or {}
    if config.given_range:
        given = {EVERY_KIND: config.given_range}
    bands = len(band_ranges(known)) if known else _count_bands(source, channels)
    if channels not in (None, *([bands] if bands else CHANNEL_COUNTS)):
        found = f"{bands} bands" if bands else "grey or colour pictures"
        raise InputError(f"the job needs {channels} channels, but {source.name} has {found}")
    # Grey data has one cache and one digest, whether its single channel was asked for or found.
    layout = _Layout(size, 4 if channels == 4 else 3, aspect, bool(config.preserve_input_precision), source.view)
    stamp = source.stamp()
    # The data's own range is known only once all of it has been read. Most data has the declared one.
    cached = _cached(source, stamp, layout.with_bands(bands), config)
    survey = Survey(cached.about["seen"])
    if not (bands or known) and channels in (None, 3) and survey.is_unlike_colour:
        bands = 3
    found_ranges = survey.ranges(as_bands=bands > 0)
    ranges = {kind: range_of(kind, found_ranges | given) for kind in found_ranges}
    if bands or any(span != declared_range(kind) for kind, span in ranges.items()):
        layout = replace(layout.with_bands(bands), ranges=ranges)
        cached = _cached(source, stamp, layout, config)
    if channels == 1 and not cached.about["grey"]:
        layout = replace(layout, channels=1)
        cached = _cached(source, stamp, layout, config)
    index, rows, extents, hashes = cached
    digest, damaged = index["digest"], dict(index["damaged"])
    _check_damage(damaged, len(source), config.skip_damaged)
    labels = np.delete(source.labels, list(damaged))
    step = source.view.step if source.view.window else 1
    channels = channels or bands or (1 if index["grey"] else 3)
    return Pictures(rows, extents, labels, size, layout.channels, channels, digest, damaged, hashes, ranges, step)


def _count_bands(source: Source, channels: int | None) -> int:
    """Return the bands of the first picture that opens, or 0. Four channels are RGBA if grey or colour is asked for."""
    for row in source.spread(8).rows:
        with suppress(*DECODER_ERRORS):  # decoding reports the damaged
            bands = count_bands(row.open(), row.page, channels) or 0
            return 0 if bands == 4 and channels in (1, 3) else bands
    return 0


@dataclass(frozen=True)
class _Layout:
    size: tuple[int, int]
    channels: int
    aspect: float
    deep: bool
    view: View
    ranges: Ranges | None = None

    def with_bands(self, count: int) -> "_Layout":
        """Return the layout for so many bands, if any, before their ranges are known."""
        ranges: Ranges = {f"{BAND}{band}": (0, 1) for band in range(count)}
        return replace(self, channels=count, deep=True, ranges=ranges) if count else self

    @property
    def row_type(self) -> np.dtype:
        pixels = math.prod(max(side, self.view.window or 0) for side in self.size) * self.aspect
        return np.dtype((np.uint16 if self.deep else np.uint8, (int(pixels) * self.channels,)))

    def decode(self, factor: int, rows: list[Row]) -> tuple[list[np.ndarray | str], Survey]:
        """Return each row's pixels, or what is wrong with it, and the values that were seen."""
        results: list[np.ndarray | str] = []
        survey = Survey()
        for row in rows:
            try:
                view = self.view
                if partner := row.partner:
                    height, width = upright_size(partner.open(), partner.page)
                    view = replace(view, like=(height // factor, width // factor))
                reading = self.size, self.channels, self.aspect, self.deep, self.ranges, survey, row.page, view
                results.append(read_pixels(row.open(), *reading))
            except Exception as error:  # each decoder fails in its own way
                if is_out_of_memory(error):
                    raise
                results.append(f"{row.name}: {first_line(error)}")
        return results, survey


class _Cached(NamedTuple):
    about: dict[str, Any]
    rows: np.ndarray
    extents: np.ndarray
    hashes: np.ndarray


def _cached(source: Source, stamp: str, layout: _Layout, config: DataConfig) -> _Cached:
    root = cache_root(config.cache_dir) / "pictures"
    ranges = [(kind, float(low), float(high)) for kind, (low, high) in (layout.ranges or {}).items()]
    key = f"{CACHE_VERSION} {source.location} {replace(layout, ranges=None)} {ranges}"
    name = xxhash.xxh3_64_hexdigest(os.fsencode(key))
    folder = root / f"{name}-{stamp}"  # never replaced in place, since Windows refuses that while it is mapped
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{name}.lock"):
        if (opened := _open(folder, layout)) is None:
            for outdated in root.glob(f"*{name}*/"):
                shutil.rmtree(outdated, ignore_errors=True)
            with new_cache_folder(folder) as staging:
                index = _decode_all(source, layout, staging, config)
                (staging / "index.json").write_text(json.dumps(index))
            opened = _open(folder, layout)
    if opened is None:
        raise InputError(f"the picture cache in {folder} cannot be read back; choose another {flag('cache_dir')}")
    return opened


def _open(folder: Path, layout: _Layout) -> _Cached | None:
    with suppress(OSError, ValueError, EOFError):
        index = json.loads((folder / "index.json").read_text())
        extents, hashes = np.load(folder / "extents.npy"), np.load(folder / "hashes.npy")
        rows = np.memmap(folder / "pixels.bin", layout.row_type, "r", shape=len(extents))
        return _Cached(index, rows, extents, hashes)
    return None


def _decode_all(source: Source, layout: _Layout, folder: Path, config: DataConfig) -> dict[str, Any]:
    row_bytes = layout.row_type.itemsize
    if len(source) * row_bytes > shutil.disk_usage(folder).free:
        raise InputError(
            f"the decoded pictures need {math.ceil(len(source) * row_bytes / 1e6):,} MB, more than is free in "
            f"{folder.parent}; lower {flag('resolution')} or choose another {flag('cache_dir')}"
        )
    threads = config.dataloader_num_workers or min(MAX_THREADS, os.cpu_count() or 1)
    decode = partial(layout.decode, source.pairing.factor if source.pairing else 1)
    extents, hashes, kept = np.empty((len(source), 2), np.int32), np.empty(len(source), np.uint64), 0
    digest, grey, damaged, survey, rows = xxhash.xxh3_128(), True, list[tuple[int, str]](), Survey(), iter(source.rows)
    with (
        ThreadPoolExecutor(threads) as pool,
        (folder / "pixels.bin").open("wb") as file,
        progress_bar("Decoding", len(source), unit=" pictures") as progress,
    ):
        while batch := list(islice(rows, 4 * threads * ROWS_PER_TASK)):
            tasks = [batch[start : start + ROWS_PER_TASK] for start in range(0, len(batch), ROWS_PER_TASK)]
            for results, seen in pool.map(decode, tasks):
                for kind, extremes in seen.seen.items():
                    survey.add(kind, *extremes)
                for pixels in results:
                    if isinstance(pixels, str):
                        damaged.append((kept + len(damaged), pixels))
                        continue
                    grey = grey and bool((pixels == pixels[..., :1]).all())
                    content = pixels.tobytes()
                    extents[kept], hashes[kept] = pixels.shape[:2], xxhash.xxh3_64_intdigest(content)
                    kept += 1
                    digest.update(content)
                    file.write(content.ljust(row_bytes, b"\0"))
            progress.update(len(batch))
            _check_damage(dict(damaged), len(source), config.skip_damaged)
    np.save(folder / "extents.npy", extents[:kept])
    np.save(folder / "hashes.npy", hashes[:kept])
    return {"digest": digest.hexdigest(), "grey": grey, "damaged": damaged, "seen": survey.seen}


def _check_damage(damaged: dict[int, str], total: int, skip: bool | None) -> None:
    if damaged and (not skip or len(damaged) == total):
        way_out = "No picture can be read" if skip else f"Mend or remove them, or pass {flag('skip_damaged', True)}"
        raise InputError(f"cannot read {'; '.join(islice(damaged.values(), 5))}. {way_out}")
