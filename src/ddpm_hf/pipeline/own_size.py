"""Results at their input's own size, from a model that has one size.

An upscaler works through tiles. Any other model sees a window, which is the whole picture or the surroundings of a
mask, resized to its own size. Pictures here are (C, H, W) floats in [0, 1], on the host.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import batched, cycle, product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError, flag
from ..images import Given, sizes_of
from ..images.arguments import is_white, read_each
from ..images.reading import View
from ..models.classes import as_list
from ..models.pairing import luma, side_step
from ..runtime.progress import progress_bar
from .base import BasePipeline, Generators, count_pictures

# In pixels of the result. Group norm gives each tile its own statistics, so neighbours fade into one another.
TILE = 256
OVERLAP = 16
PIXELS_AT_ONCE = 2**16
DEVICE_PIXELS_AT_ONCE = 2**20
WINDOW_MARGIN = 2  # a mask's window is so many times as wide and high as the mask

Window = tuple[slice, slice]


@dataclass(frozen=True)
class Input:
    """What one result is made from. A condition is as the model takes it, so an upscaler's is the smaller side."""

    image: Tensor | None
    mask: Tensor | None
    condition: Tensor | None
    size: tuple[int, int]  # of the result

    def window(self, size: tuple[int, int]) -> Window:
        """Return the part that a model of `size` sees. Around a mask it keeps the model's shape where there is room."""
        if self.mask is None or not self.mask.any():
            return slice(0, self.size[0]), slice(0, self.size[1])
        spans = [self.mask[0].any(1 - axis).nonzero()[[0, -1], 0].tolist() for axis in (0, 1)]
        zoom = max(1, *(WINDOW_MARGIN * (last + 1 - first) / side for (first, last), side in zip(spans, size)))
        parts = []
        for (first, last), side, whole in zip(spans, size, self.size):
            length = min(whole, math.ceil(zoom * side))
            start = min(max(0, (first + last + 1 - length) // 2), whole - length)
            parts.append(slice(start, start + length))
        return parts[0], parts[1]


def needs_resizing(pipe: BasePipeline, image: Given | None, condition: Given | None) -> bool:
    """Tell whether any input has another size than the model's. A colouriser's result is always reworked."""
    size, pairing = pipe.picture_shape[1:], pipe.pairing
    if condition is None:
        return bool(sizes_of(image) - {size})
    if pairing is None:  # the call will say so
        return False
    return pairing.kind == "grey" or bool(sizes_of(image) - {size} or sizes_of(condition) - {pairing.shape(size)[1:]})


def at_own_size(
    pipe: BasePipeline,
    call: partial[Any],
    given: dict[str, Any],
    batch_size: int,
    generator: Generators,
    class_labels: Any,
    latents: Tensor | None,
    output_type: str | None,
) -> list[Tensor]:
    """Return the results for the `given` images, masks and conditions. `call` draws at the model's size."""
    pairing, ranges = pipe.pairing, pipe.encoding.ranges
    readers: dict[str, Any] = {"image": (pipe.picture_shape[0], ranges), "mask_image": (1,)}
    if pairing:
        readers["condition_image"] = pairing.channels, pairing.ranges or ranges, View(map=pairing.map)
    read = {name: None if value is None else read_each(value, *readers[name]) for name, value in given.items()}
    labels = as_list(class_labels)
    count = count_pictures(batch_size, class_labels=labels, latents=latents, **read)
    inputs = _pair_up(pipe, count, *read.values())

    def drawing(**fixed: Any) -> Callable[..., Tensor]:
        return lambda **arguments: call(**fixed, **arguments)[0].cpu()

    if given["image"] is not None or not pairing or pairing.factor == 1:
        draw = drawing(generator=generator, class_labels=class_labels, latents=latents)
        return _through_windows(pipe, inputs, draw, 1 - (call.keywords["strength"] or 0))
    if latents is not None:
        raise InputError(f"latents fit only a condition of the model's own size; or pass {flag('own_size', False)}")
    pipe.noise_source(generator, count)  # to check their number
    generators = generator if isinstance(generator, list) else [generator] * count
    dtype = torch.uint8 if output_type == "pil" and not pipe.encoding.has_bands else torch.float32
    return [
        _through_tiles(pipe, each.condition, drawing(generator=source, class_labels=label), source, dtype)
        for each, source, label in zip(inputs, generators, cycle(labels))
    ]


def resize(x: Tensor, size: Any, mode: str = "bicubic") -> Tensor:
    return x if x.shape[1:] == tuple(size) else F.interpolate(x[None], size, mode=mode, antialias=mode == "bicubic")[0]


def _through_windows(pipe: BasePipeline, inputs: list[Input], draw: Callable[..., Tensor], kept: float) -> list[Tensor]:
    """Return a result for each input. An edit gets the share `kept` of the detail that the model could not see."""
    size, pairing = pipe.picture_shape[1:], pipe.pairing
    windows = [each.window(size) for each in inputs]
    arguments: dict[str, list[Tensor]] = {"image": [], "mask_image": [], "condition_image": []}
    for each, window in zip(inputs, windows):
        if each.image is not None:
            arguments["image"].append(resize(each.image[:, *window], size).clamp(0, 1))
        if each.mask is not None:
            arguments["mask_image"].append(F.adaptive_max_pool2d(each.mask[:, *window].float(), size))
        if pairing and each.condition is not None:
            mode = "nearest-exact" if pairing.map else "bicubic"
            seen = resize(each.condition, each.size, mode)[:, *window]
            arguments["condition_image"].append(resize(seen, pairing.shape(size)[1:], mode).clamp(0, 1))
    drawn = draw(**{name: torch.stack(values) for name, values in arguments.items() if values})
    results = []
    for number, (each, window, small) in enumerate(zip(inputs, windows, drawn)):
        extent = [part.stop - part.start for part in window]
        if pairing and pairing.kind == "grey" and each.condition is not None:
            result = _coloured(each.condition[:, *window], resize(small, extent))
        elif each.image is not None and kept:
            result = kept * each.image[:, *window] + resize(small - kept * arguments["image"][number], extent)
        else:
            result = resize(small, extent)
        if each.image is not None and each.mask is not None:
            whole = each.image.clone()
            whole[:, *window] = torch.where(each.mask[:, *window], result, whole[:, *window])
            result = whole
        results.append(result.clamp_(0, 1))
    return results


def _coloured(grey: Tensor, picture: Tensor) -> Tensor:
    """Return `grey` with the colours of `picture`, made paler where they would not fit its brightness."""
    colour = picture[:3] - luma(picture[None])[0]
    room = (torch.where(colour > 0, 1 - grey, grey) / colour.abs().clamp(min=1e-6)).amin(0).clamp(max=1)
    return torch.cat([grey + room * colour, picture[3:]])


def _through_tiles(
    pipe: BasePipeline, small: Any, draw: Callable[..., Tensor], generator: Generators, dtype: torch.dtype
) -> Tensor:
    """Enlarge one picture. The result is in uint8 or float32, and is all that grows with the picture."""
    pairing, size = pipe.pairing, pipe.picture_shape[1:]
    assert pairing
    factor = pairing.factor
    # In pixels of the input. Only a model of the difference from bicubic works at other sizes than its own.
    step = side_step(pairing.factor, len(pipe.unet.config.block_out_channels))
    padded = [-(-side // step) * step for side in small.shape[1:]]
    if pipe.is_upscaler:
        tile = [_least_tile(whole, TILE // factor, OVERLAP // factor, step) for whole in padded]
    else:
        tile = [side // factor for side in size]
        padded = [*map(max, padded, tile)]
    height, width = small.shape[1:]
    small = F.pad(small[None], (0, padded[1] - width, 0, padded[0] - height), mode="replicate")[0]
    overlap = min(OVERLAP // factor, min(tile) // 2)
    starts = [_starts(whole, side, overlap) for whole, side in zip(padded, tile)]

    # Every tile cuts its noise from one pattern that repeats, so that neighbours agree where they overlap.
    shape = [side * factor for side in tile]
    noise = pipe.noise_source(generator, 1)(torch.empty(1, pipe.sample_shape[0], *shape, device="meta"))[0]
    canvas = torch.zeros(pipe.picture_shape[0], padded[0] * factor, padded[1] * factor, dtype=dtype)
    fade = (torch.arange(max(shape)) + 1).div(overlap * factor + 1).clamp(max=1)
    budget = PIXELS_AT_ONCE if pipe.execution_device.type == "cpu" else DEVICE_PIXELS_AT_ONCE
    corners = list(batched(product(*starts), max(1, budget // math.prod(shape))))
    for batch in progress_bar("Enlarging", len(corners), iterable=corners):
        conditions = torch.stack([small[:, top : top + tile[0], left : left + tile[1]] for top, left in batch])
        latents = torch.stack([noise.roll((-top * factor, -left * factor), (1, 2)) for top, left in batch])
        for (top, left), part in zip(batch, draw(condition_image=conditions, latents=latents)):
            place = canvas[:, top * factor : top * factor + shape[0], left * factor : left * factor + shape[1]]
            share = (fade[: shape[0], None] if top else 1) * (fade[: shape[1]] if left else torch.ones(()))
            mixed = torch.lerp(place.float(), part * 255 if dtype == torch.uint8 else part, share)
            place.copy_(mixed.round() if dtype == torch.uint8 else mixed)
    return canvas[:, : height * factor, : width * factor]


def _least_tile(whole: int, most: int, overlap: int, step: int) -> int:
    """Return the smallest multiple of `step` that covers a side in as few tiles as `most` would."""
    count = len(_starts(whole, most, overlap)) if whole > most else 1
    return math.ceil((whole + (count - 1) * overlap) / count / step) * step


def _starts(whole: int, tile: int, overlap: int) -> list[int]:
    """Spread tiles evenly along a side, each sharing at least `overlap` with the next."""
    count = 1 + math.ceil((whole - tile) / (tile - overlap))
    return np.linspace(0, whole - tile, count).round().astype(int).tolist()


def _pair_up(pipe: BasePipeline, count: int, *given: list[Tensor] | None) -> list[Input]:
    """Join images, masks and conditions, of which there are none, one or `count`, and check that their sizes agree."""
    inputs = []
    for number in range(count):
        image, mask, condition = (values[number % len(values)] if values else None for values in given)
        factor = pipe.pairing.factor if pipe.pairing else 1
        lead: Any = condition if image is None else image
        height, width = (side * (factor if image is None else 1) for side in lead.shape[1:])
        for name, other in (("mask_image", mask), ("condition_image", condition)):
            if other is not None and abs(other.shape[1] * width - other.shape[2] * height) >= max(height, width):
                raise InputError(
                    f"{flag(name)} is {other.shape[1]}x{other.shape[2]} (height x width), but must have the shape of "
                    f"the image, {height}x{width}"
                )
        mask = None if mask is None else is_white(resize(mask, (height, width), "nearest-exact"))
        if condition is not None and factor == 1:
            condition = resize(condition, (height, width))
        inputs.append(Input(image, mask, condition, (height, width)))
    return inputs
