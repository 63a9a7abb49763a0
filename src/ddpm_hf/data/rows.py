"""Undecoded pictures, whatever holds them, and `Source`: the rows of one split with their classes."""

import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..images.decoding import DECODER_ERRORS, Page, upright_size
from ..images.decoding import Source as Readable
from ..images.reading import WHOLE, View
from ..models.pairing import HALVES, Pairing

SURVEYED, USUAL_SHARE = 256, 0.9


class Row(NamedTuple):
    name: str  # what to call it in a message
    open: Callable[[], Readable]
    page: Page | None = None
    partner: Any = None  # for a condition, its target's row


@dataclass(frozen=True)
class Rows:
    """The rows at some indices of a list or a table."""

    fetch: Callable[[list[int]], Iterator[Row]]
    indices: np.ndarray
    identity: str  # tells these rows from others in the same files
    files: Callable[[], Iterable[str]]  # lists the files that they are read from

    @classmethod
    def of(cls, rows: list[Row], identity: str, files: Iterable[str] = ()) -> "Rows":
        return cls(partial(map, rows.__getitem__), np.arange(len(rows)), identity, dict.fromkeys(files).keys)

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Row]:
        return self.fetch(self.indices.tolist())

    def select(self, picked: np.ndarray) -> "Rows":
        return replace(self, indices=self.indices[picked])


def stamp_files(paths: Iterable[str], more: str = "") -> str:
    """Make a digest that changes whenever a file is written or replaced, even if its size and date are kept."""
    digest = xxhash.xxh3_128(os.fsencode(more))
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:  # decoding will name it
            continue
        digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"))
    return digest.hexdigest()


def evenly_spaced(total: int, count: int) -> np.ndarray:
    """Pick at most `count` different indices below `total`, from the first to the last."""
    return np.unique(np.linspace(0, total - 1, count).astype(int))


def number_labels(values: Iterable[str | None], names: list[str]) -> np.ndarray:
    index = {name: number for number, name in enumerate(names)}
    return np.array([-1 if value is None else index.get(value, -1) for value in values], dtype=np.int64)


@dataclass(frozen=True)
class Source:
    """The undecoded pictures of one split, with their classes. `open_source` fills in where they came from."""

    rows: Rows
    labels: np.ndarray  # indices into class_names; -1 for none
    class_names: list[str]
    condition_rows: Rows | None = None  # each row's paired picture
    name: str = ""  # for messages: a Hub id, or the last part of a path, which is never published
    location: str = ""
    split: str = ""
    hub_id: str | None = None
    open_held_out: "Callable[[], Source] | None" = None
    passed_over: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pairing: Pairing | None = None
    view: View = WHOLE

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def held_out(self) -> "Source | None":
        """A validation or test split. It is downloaded only when this is asked for."""
        source = self.open_held_out() if self.open_held_out else None
        return source if source and len(source) else None

    @property
    def conditions(self) -> "Source | None":
        """Any conditions that are read from files, as pictures of their own."""
        if self.condition_rows is None or self.pairing is None:
            return None
        targets, conditions, pairing = self.rows, self.condition_rows, self.pairing

        def fetch(indices: list[int]) -> Iterator[Row]:
            pairs = zip(conditions.fetch(indices), targets.fetch(indices))
            return (row if pairing.kind in HALVES else row._replace(partner=target) for row, target in pairs)

        rows = replace(conditions, fetch=fetch, files=lambda: [*conditions.files(), *targets.files()])
        half = pairing.kind if pairing.kind in HALVES else None
        view = View(half, pairing.window and pairing.window // pairing.factor, map=pairing.map)
        return replace(self, rows=rows, condition_rows=None, location=f"{self.location}:conditions", view=view)

    @cached_property
    def _sizes(self) -> list[tuple[int, int]]:
        """The sizes of a sample of the pictures, read from their headers."""
        sizes = []
        for row in self.spread(SURVEYED).rows:
            with suppress(*DECODER_ERRORS):  # decoding reports the damaged
                height, width = upright_size(row.open(), row.page)
                sizes.append((height, width // 2 if self.view.half else width))
        return sizes

    @property
    def usual_size(self) -> tuple[int, int] | None:
        """The size that nearly all pictures share, if any."""
        shared = [size for size, count in Counter(self._sizes).items() if count >= USUAL_SHARE * len(self._sizes)]
        return shared[0] if shared else None

    @property
    def short_side(self) -> int | None:
        """The median of the pictures' shorter sides."""
        return statistics.median_low(map(min, self._sizes)) if self._sizes else None

    @property
    def long_side(self) -> int | None:
        """The longest side among the pictures that were looked at."""
        return max(map(max, self._sizes), default=None)

    def spread(self, count: int) -> "Source":
        """Keep at most `count` rows, evenly spaced, because data is often sorted by class."""
        return self.select(evenly_spaced(len(self), count), f"spread {count}")

    def head(self, count: int) -> "Source":
        """Keep the first `count` rows, unless the data is sorted by class and they would not stand for it."""
        if count >= len(self):
            return self
        is_sorted = self.labels[0] != self.labels[-1] and (np.diff(self.labels) >= 0).all()
        return self.spread(count) if is_sorted else self.select(np.arange(count), f"head {count}")

    def with_classes(self, names: list[str]) -> "Source":
        """Renumber the labels by another split's class names."""
        if names == self.class_names:
            return self
        return replace(self, labels=number_labels([*self.class_names, None], names)[self.labels], class_names=names)

    def select(self, picked: np.ndarray, name: str) -> "Source":
        rows = self.rows.select(picked)
        conditions = self.condition_rows and self.condition_rows.select(picked)
        location = f"{self.location}:{name}"
        return replace(self, rows=rows, condition_rows=conditions, labels=self.labels[picked], location=location)

    def files(self) -> Iterable[str]:
        return self.rows.files()

    def stamp(self) -> str:
        """Make a digest that changes whenever a file behind the rows does."""
        return stamp_files(self.files(), self.rows.identity)
