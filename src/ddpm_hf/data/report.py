"""Describes the data in a few lines, for `inspect` and the start of a run."""

from collections.abc import Sequence

import numpy as np

from ..config.options import GRID_PICTURES
from ..errors import flag
from ..images.ranges import describe_ranges
from .cache import Pictures
from .rows import Source

KINDS = {1: "grey", 3: "RGB", 4: "RGBA"}
MAX_LISTED = 10
GRID_COLUMNS = 10


def class_counts(source: Source, pictures: Pictures) -> dict[str, int]:
    counts = np.bincount(pictures.labels[pictures.labels >= 0], minlength=len(source.class_names))
    return dict(zip(source.class_names, counts.tolist()))


def describe_channels(pictures: Pictures) -> str:
    return f"with {pictures.channels} bands" if pictures.has_bands else KINDS[pictures.channels]


def describe(source: Source, pictures: Pictures, every_class: bool = False) -> list[str]:
    shape = f"{pictures.size[0]}x{pictures.size[1]} {describe_channels(pictures)}"
    lines = [f"Data: {len(pictures):,} pictures from {source.name} ({source.split}), as {shape}"]
    if pairing := source.pairing:
        kind = f"a condition {pairing.factor} times smaller" if pairing.factor > 1 else "a condition"
        lines.append(f"Each is paired with {f'a map of classes, by their {pairing.map}' if pairing.map else kind}")
    if source.view.window:
        lines.append(f"Crops come from the middle {source.view.window} pixels of each picture, at its own scale")
    if ranges := describe_ranges(pictures.ranges):
        lines.append(f"Values from black to white: {ranges}; {flag('value_range')} sets another range")
    if duplicates := len(pictures) - len(pictures.distinct):
        lines.append(f"Duplicates: {duplicates:,} pictures repeat an earlier one exactly")
    lines += [f"Note: {note}" for note in source.notes]
    groups = {
        "Classes": [f"{name} ({count})" for name, count in class_counts(source, pictures).items()],
        "Passed over": source.passed_over,
        "Skipped, as damaged": list(pictures.damaged.values()),
    }
    for title, items in groups.items():
        listed = ", ".join(items) if every_class and title == "Classes" else some(items)
        lines += [f"{title} ({len(items)}): {listed}"] if items else []
    return lines


def class_grid(pictures: Pictures) -> tuple[np.ndarray, int | None]:
    """Choose a grid's pictures and its columns: a row for each class, or one picture each if there are many."""
    order = np.argsort(pictures.labels, kind="stable")
    classes = np.split(order, np.unique(pictures.labels[order], return_index=True)[1][1:])
    if len(classes) == 1:
        return order[:GRID_PICTURES], None
    if len(classes) > GRID_PICTURES // 2:
        return np.array([members[0] for members in classes]), None
    columns = min(GRID_COLUMNS, max(map(len, classes)))
    rows = [np.pad(members, (0, columns), constant_values=-1)[:columns] for members in classes]
    return np.concatenate(rows), columns


def some(items: Sequence[str]) -> str:
    return ", ".join(items[:MAX_LISTED]) + (", ..." if len(items) > MAX_LISTED else "")
