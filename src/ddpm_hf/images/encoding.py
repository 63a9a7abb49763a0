"""How a model's training read its pictures, so that its inputs are read and its samples written alike."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from .pixels import to_pil
from .ranges import PLAIN, Ranges, band_ranges, range_of, without_bands


@dataclass(frozen=True)
class Encoding:
    ranges: Ranges = field(default_factory=dict)
    deep: bool = False  # trained with --preserve_input_precision
    resized: bool = False
    converted: bool = False  # trained with --channels

    def __post_init__(self) -> None:
        ranges = {kind: (float(low), float(high)) for kind, (low, high) in self.ranges.items()}  # JSON has no tuples
        object.__setattr__(self, "ranges", ranges)

    @property
    def has_bands(self) -> bool:
        """Whether the channels are bands of data, and not colours."""
        return bool(band_ranges(self.ranges))

    @property
    def is_deep(self) -> bool:
        """Whether samples are written in the data's own numbers."""
        return self.has_bands or self.deep and bool(self.ranges.keys() - {PLAIN})

    @property
    def _own(self) -> tuple[str, Any, Any]:
        """The kind and range of the data's numbers. Several kinds of deep data have no one range, and get 16 bits."""
        kinds = sorted(without_bands(self.ranges).keys() - {PLAIN}) or [PLAIN]
        if self.has_bands:
            lows, highs = np.transpose(band_ranges(self.ranges))
            return kinds[0], lows, highs
        return (kinds[0], *range_of(kinds[0], self.ranges)) if len(kinds) == 1 else ("integer", 0, 65535)

    def to_values(self, unit: np.ndarray) -> np.ndarray:
        """Turn samples in [0, 1] into the data's own numbers."""
        kind, low, high = self._own
        values = low + unit.astype(np.float64) * (high - low)
        if kind == "float":
            return values.astype(np.float32)
        low, high = np.min(low), np.max(high)
        if kind == PLAIN and 0 <= low <= high <= 255:
            return values.round().astype(np.uint8)
        return values.round().astype(np.uint16 if 0 <= low <= high < 2**16 else np.int32 if high < 2**31 else np.uint32)

    def to_picture(self, values: np.ndarray) -> Image.Image:
        """Turn one result of `to_values` into an 8-bit picture to look at."""
        _, low, high = self._own
        unit = torch.from_numpy((values.astype(np.float64) - low) / (high - low))
        return to_pil(2 * unit.permute(2, 0, 1)[None] - 1, self.has_bands)[0]


def suffix_for(values: np.ndarray) -> str:
    """Choose PNG where every reader keeps all of it."""
    return ".png" if values.dtype in (np.uint8, np.uint16) and values.shape[-1] == 1 else ".tif"


def save_values(values: np.ndarray, path: Path, has_bands: bool) -> None:
    """Save (H, W, C) in the format of `suffix_for`."""
    values = values[..., 0] if values.shape[2] == 1 else values
    if path.suffix == ".png":
        Image.fromarray(values).save(path)
    else:
        import tifffile

        is_colour = values.ndim == 3 and not has_bands
        tifffile.imwrite(path, values, photometric="rgb" if is_colour else "minisblack", planarconfig="contig")
