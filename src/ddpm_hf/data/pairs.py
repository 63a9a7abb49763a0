"""Finds each target's condition, and how both sides are to be read."""

import math
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from PIL import Image

from ..config.data import DataConfig
from ..errors import InputError, flag
from ..images.decoding import DECODER_ERRORS, Raster, decode, upright_size
from ..images.reading import View
from ..models.pairing import GIVEN, HALVES, REDUCTIONS, Pairing
from ..runtime.names import same_spelling
from ..runtime.storage import cache_root
from .cache import prepare
from .files import Item, find_pictures, list_folder
from .report import some
from .rows import Row, Source
from .splits import shared_start

SURVEYED_PAIRS = 16
MAX_FACTOR = 8
LEAST_CORRELATION = 0.7  # between the thumbnails of a picture and of a small copy
# A map of classes has few values, in large patches. With only two it is a mask or a drawing, which resizes smoothly.
MAP_VALUES = range(3, 41)
MAP_EVENNESS = 0.7  # the share of pixels that equal their neighbour
# An upscaler crops from the middle of each photograph. These windows together hold about so many pixels at most.
WINDOW_PIXELS = 2**27
WINDOW_SIDES = (128, 2048)
WINDOW_STEP = 24  # a multiple of every usual factor


def _key(item: Item) -> str:
    """Return a picture's relative name without its suffix."""
    return same_spelling(posixpath.splitext(item.name)[0])


class ConditionFolder:
    """The pictures of a folder. Its path may end in a pattern for their names, such as `*_labelIds.png`."""

    def __init__(self, folder: str | Path, cache: Path) -> None:
        root, pattern = Path(folder).resolve(), "*"
        if "*" in root.name and not root.exists():
            root, pattern = root.parent, root.name
        listing = list_folder(root)
        files = [name for name in listing.files if fnmatchcase(posixpath.basename(name), pattern)]
        # Our own samples are left out of data, unless they are all that there is.
        self.items = find_pictures(root, files, cache).items or find_pictures(root, listing.samples, cache).items
        if not self.items:
            raise InputError(f"{folder} holds no pictures")
        self.by_key: dict[str, Item] = {}
        for item in self.items:
            if (other := self.by_key.setdefault(_key(item), item)) is not item:
                raise InputError(f"{other.name} and {item.name} in {folder} differ only in their suffix; keep one")

    def partners(self, targets: Sequence[Item], everything: Sequence[Item], notes: list[str]) -> list[Item]:
        """Find each target's condition. `everything` has the targets of all splits."""
        cut, ending = self._endings([*map(_key, targets)])

        def key(item: Item) -> str:
            return _key(item).removesuffix(cut) + ending

        if alone := [target.name for target in targets if key(target) not in self.by_key]:
            raise InputError(f"{len(alone):,} pictures have no partner in {flag('condition_dir')}: {some(alone)}")
        used = set(map(key, everything))
        if unused := [item.name for name, item in self.by_key.items() if name not in used]:
            notes.append(f"{len(unused):,} conditions have no target, and are left out: {some(unused)}")
        return [self.by_key[key(target)] for target in targets]

    def _endings(self, keys: list[str]) -> tuple[str, str]:
        """Return the ending of all targets' names, and the one that stands in its place in the conditions'."""
        if any(key in self.by_key for key in keys):
            return "", ""
        shared = shared_start([posixpath.basename(key)[:0:-1] for key in keys])[::-1]
        for cut in (shared[start:] for start in range(len(shared), -1, -1)):
            stems = [key.removesuffix(cut) for key in keys]
            endings = {name.removeprefix(stems[0]) for name in self.by_key if name.startswith(stems[0])}
            matches = {end: sum(stem + end in self.by_key for stem in stems) for end in sorted(endings)}
            fitting = [end for end, count in matches.items() if 2 * count > len(stems)]
            if len(fitting) > 1:
                raise InputError(
                    f"each picture has several partners, whose names end in {some(fitting)}; choose by adding "
                    f"/*{fitting[0]}.* to {flag('condition_dir')}"
                )
            if fitting:
                return cut, fitting[0]
        return "", ""


def condition_files(location: str | Path) -> dict[str, str]:
    """List the paths of one picture, or of those in a folder, by their relative names without the suffix."""
    path = Path(location)
    if path.is_file():
        return {path.stem: str(path)}
    items = ConditionFolder(path, cache_root()).by_key
    if packed := [item.name for item in items.values() if item.row.name != item.path]:
        raise InputError(f"{packed[0]} lies in an archive, array or stack; conditions must be files of their own")
    return {key: item.path for key, item in items.items()}


def find_pairing(source: Source, config: DataConfig, may_crop: bool) -> Pairing | None:
    """Say how `source` is paired, as far as that is known before it is decoded.

    Only with `may_crop` does an upscaler learn from crops. A pretrained network keeps seeing whole pictures.
    """
    kind = config.condition_from or (GIVEN if source.condition_rows else None)
    if kind is None:
        return None
    pairing = Pairing(kind, 0, False)
    if kind == GIVEN:
        pairs = list(_surveyed(source))
        factor = _factor(pairs)
        pairing = replace(pairing, reduction=factor, map=None if factor else _kind_of_map([pair[2] for pair in pairs]))
    if may_crop and (kind in REDUCTIONS or pairing.reduction):
        affordable = np.clip(math.isqrt(WINDOW_PIXELS // len(source)), *WINDOW_SIDES)
        side = min(int(affordable), source.long_side or 1)
        pairing = replace(pairing, window=math.ceil(side / WINDOW_STEP) * WINDOW_STEP)
    return pairing


def paired(source: Source, pairing: Pairing | None, config: DataConfig) -> Source:
    """Return `source` with both sides set to be read as `pairing` says, and without damaged pairs if that is asked."""
    if pairing is None:
        return source
    if pairing.kind in HALVES:
        source = replace(source, condition_rows=source.rows)
    other_half = HALVES.get(pairing.kind)
    source = replace(source, pairing=pairing, view=View(other_half, pairing.window, pairing.factor))
    if config.skip_damaged and source.conditions:
        sides = [prepare(replace(side, view=View()), config, (4, 4), None) for side in (source, source.conditions)]
        if skipped := sorted({row for side in sides for row in side.damaged}):
            reasons = [reason for side in sides for reason in side.damaged.values()]
            note = f"{len(skipped):,} pairs are skipped, as damaged: {some(reasons)}"
            source = source.select(np.delete(np.arange(len(source)), skipped), f"without {skipped}")
            source = replace(source, notes=[*source.notes, note])
    return source


def _surveyed(source: Source) -> Iterator[tuple[Row, Row, np.ndarray]]:
    """Yield a few pairs, each with its condition's stored values as (H, W, C)."""
    part = source.spread(SURVEYED_PAIRS)
    for target, condition in zip(part.rows, part.condition_rows or ()):
        with suppress(*DECODER_ERRORS):  # decoding reports the damaged
            yield target, condition, _stored_values(condition)


def _stored_values(row: Row) -> np.ndarray:
    stored = decode(row.open(), row.page, 256, as_bands=True)
    if isinstance(stored, Raster):
        return stored.values
    return np.atleast_3d(np.asarray(stored.convert("RGB") if stored.mode == "P" else stored))


def _kind_of_map(conditions: list[np.ndarray]) -> str | None:
    """Return "ids" or "colours" if the conditions are maps of classes."""
    counts = []
    for values in conditions:
        is_even = (values[:, 1:] == values[:, :-1]).all(2).mean() >= MAP_EVENNESS
        if values.dtype.kind == "f" or values.shape[2] > 4 or not is_even:
            return None
        counts.append(len(np.unique(values.astype(np.int64) @ 2 ** (16 * np.arange(values.shape[2])))))
    if not counts or max(counts) not in MAP_VALUES:
        return None
    return "ids" if all(values.shape[2] == 1 for values in conditions) else "colours"


def _factor(pairs: list[tuple[Row, Row, np.ndarray]]) -> int | None:
    """Return how many times smaller the conditions are, if they are shrunk copies of their targets."""
    factors, likeness, has_colour = set(), [], []
    for target, condition, values in pairs:
        with suppress(*DECODER_ERRORS):
            large, small = (np.array(upright_size(row.open(), row.page)) for row in (target, condition))
            factor = round(large[0] / small[0])
            if not 1 < factor <= MAX_FACTOR or (np.abs(large - factor * small) >= factor).any():
                return None
            factors.add(factor)
            sides = _stored_values(target), values
            has_colour.append([np.ptp(side[..., :3], axis=2).any() for side in sides])
            greys = (np.array(Image.fromarray(side.mean(2, dtype=np.float32)).resize((8, 8))) for side in sides)
            a, b = (np.ravel(grey) - np.mean(grey) for grey in greys)
            likeness.append(a @ b >= LEAST_CORRELATION * np.linalg.norm(a) * np.linalg.norm(b))
    is_copy = len(factors) == 1 and np.mean(likeness) > 0.5 and len({*np.any(has_colour, axis=0)}) == 1
    return factors.pop() if is_copy else None
