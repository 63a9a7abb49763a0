"""Between 8-bit pixels and the model's range, and sheets of results."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..config.options import CHANNEL_COUNTS

MOST_TILES = 16


def from_pixels(pixels: Tensor) -> Tensor:
    """Turn unsigned (B, H, W, C) into float (B, C, H, W) in [-1, 1] (section 3.3)."""
    return pixels.permute(0, 3, 1, 2).float().contiguous() / (torch.iinfo(pixels.dtype).max / 2) - 1


def to_unit(x: Tensor) -> Tensor:
    return (x / 2 + 0.5).clamp(0, 1)


def to_pixels(x: Tensor) -> Tensor:
    """Turn (B, C, H, W) in [-1, 1] into uint8 (B, H, W, C)."""
    return (to_unit(x) * 255).round().to(torch.uint8).permute(0, 2, 3, 1)


def to_pil(x: Tensor, has_bands: bool = False) -> list[Image.Image]:
    """Turn (B, C, H, W) in [-1, 1] into pictures. Three bands show as colours, and others as grey tiles."""
    if x.shape[1] not in ((1, 3) if has_bands else CHANNEL_COUNTS):
        tiles = x[:, :MOST_TILES]
        columns = math.ceil(math.sqrt(tiles.shape[1]))
        tiles = F.pad(tiles, (0, 0, 0, 0, 0, -tiles.shape[1] % columns), value=1.0)
        x = tiles.unflatten(1, (-1, columns)).transpose(2, 3).flatten(3).flatten(1, 2)[:, None]
    return [Image.fromarray(pixels.squeeze(2).numpy()) for pixels in to_pixels(x).cpu()]


def grid(pictures: Sequence[Image.Image], columns: int | None = None) -> Image.Image:
    """Lay pictures out in rows on white. Small ones are enlarged by a whole factor, so their pixels stay sharp."""
    columns = min(len(pictures), columns or math.ceil(math.sqrt(len(pictures))))
    largest = [max(sides) for sides in zip(*(picture.size for picture in pictures))]
    zoom, gap = max(1, 64 // max(largest)), 2
    width, height = (side * zoom for side in largest)
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new(pictures[0].mode, (columns * (width + gap) + gap, rows * (height + gap) + gap), "white")
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        cell = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
        sheet.paste(cell, (gap + column * (width + gap), gap + row * (height + gap)))
    return sheet
