"""The data in a few lines, for `inspect` and the start of a run."""

from collections.abc import Sequence

import numpy as np

from .cache import Pictures
from .sources import Source

KINDS = {1: "grey", 3: "RGB", 4: "RGBA"}
MAX_LISTED = 10


def class_counts(source: Source, pictures: Pictures) -> dict[str, int]:
    counts = np.bincount(pictures.labels[pictures.labels >= 0], minlength=len(source.class_names))
    return dict(zip(source.class_names, counts.tolist()))


def describe(source: Source, pictures: Pictures) -> list[str]:
    shape = f"{pictures.size[0]}x{pictures.size[1]} {KINDS[pictures.channels]}"
    lines = [f"Data: {len(pictures):,} pictures from {source.name} ({source.split}), as {shape}"]
    lines += [f"Note: {note}" for note in source.notes]
    groups = {
        "Classes": [f"{name} ({count})" for name, count in class_counts(source, pictures).items()],
        "Passed over, as no pictures": source.passed_over,
        "Skipped, as damaged": pictures.damaged,
    }
    return lines + [f"{title} ({len(items)}): {_some(items)}" for title, items in groups.items() if items]


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:MAX_LISTED]) + (", ..." if len(items) > MAX_LISTED else "")
