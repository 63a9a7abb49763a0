"""Pictures encoded once into memory-mapped files. Encoding that is interrupted goes on where it stopped."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xxhash
from filelock import FileLock
from torch import Tensor

from ..errors import RunError
from ..models.augmentation import augment, view_parameters
from ..runtime.progress import progress_bar
from ..runtime.storage import cache_root, sync
from .cache import Pictures
from .rows import evenly_spaced

LATENT_TYPE = np.float16
PIXELS_AT_ONCE = 2**19
SAVING_SECONDS = 10
SURVEYED = 1024
# A view is added in so many parts, so that no step waits long for one.
PARTS_PER_VIEW = 32


class Latents:
    """The latents of views of `pictures`: first as they are, then mirrored, then cropped. See `view_parameters`.

    `encode` maps a batch on the host to latents of `shape`. Its `identity` changes whenever they would.
    """

    def __init__(
        self,
        pictures: Pictures,
        encode: Callable[[Tensor], Tensor],
        identity: str,
        shape: tuple[int, int, int],
        cache_dir: str | Path | None,
    ) -> None:
        self.pictures = pictures
        self.encode = encode
        self.shape = shape
        self.scale = 1.0
        self.values: list[np.ndarray] = []  # for each view, of as many pictures as are in use
        self.parameters: list[Tensor] = []  # for each view, of all the pictures
        self._root = cache_root(cache_dir) / "latents"
        self._name = f"{pictures.digest} {pictures.shape} {identity} {(len(pictures), 1, *shape)}"
        self._at_once = max(1, PIXELS_AT_ONCE // math.prod(pictures.size))
        self.grow(1)

    def grow(self, views: float) -> None:
        """Put so many views in use, and encode those that the cache lacks. A fraction covers the first pictures."""
        total = len(self.pictures)
        part = self._at_once * math.ceil(total / PARTS_PER_VIEW / self._at_once)
        for view in range(math.ceil(views)):
            count = total if view + 1 <= views else int((views - view) * total) // part * part
            if count and view == len(self.values):
                self.parameters.append(view_parameters(view, total))
                self.values.append(self._encoded(view, count))
            elif count and count > len(self.values[view]):
                self.values[view] = self._encoded(view, count)

    def batch(self, indices: np.ndarray, views: np.ndarray | int = 0) -> Tensor:
        rows = [self.values[view][index] for index, view in np.broadcast(indices, views)]
        return torch.from_numpy(np.stack(rows)).float() * self.scale

    def choose_views(self, indices: np.ndarray, draws: np.ndarray, most: int | None = None) -> np.ndarray:
        """Choose one of each picture's views in use, or of the first `most`, by its draw from [0, 1)."""
        counts = sum(indices < len(values) for values in self.values[:most])
        return counts - 1 - (draws * counts).astype(int)

    def views(self) -> list[Callable[[np.ndarray], Tensor]]:
        """Return a reader of the latents, and of the mirrored ones if all exist. The copy detector finds crops."""
        whole = [view for view, values in enumerate(self.values[:2]) if len(values) == len(self.pictures)]
        return [partial(self.batch, views=view) for view in whole]

    def spread(self) -> float:
        """Estimate the latents' root mean square from a sample."""
        indices = evenly_spaced(len(self.pictures), SURVEYED)
        return float(self.batch(indices).square().mean().sqrt())

    def _encoded(self, view: int, count: int) -> np.ndarray:
        """Return one view of the first `count` pictures."""
        self._root.mkdir(parents=True, exist_ok=True)
        path = self._root / (xxhash.xxh3_128_hexdigest(self._name.encode()) + (f"-{view}" if view else ""))
        with FileLock(f"{path}.lock"):
            self._fill(path, view, count)
        return np.memmap(path, LATENT_TYPE, "r", shape=(count, *self.shape))

    def _fill(self, path: Path, view: int, count: int) -> None:
        """Add the rows that a view's file lacks. A file beside it counts those that are safely on disk."""
        counter = path.with_suffix(".done")
        row_bytes = math.prod(self.shape) * np.dtype(LATENT_TYPE).itemsize
        done = 0
        with suppress(OSError, ValueError):
            counted = int(counter.read_text())
            done = counted if counted * row_bytes <= path.stat().st_size else 0
        if done >= count:
            return
        saved_at = time.monotonic()
        path.touch()
        # Written in place, since another run may have the earlier rows mapped.
        with path.open("r+b") as file, progress_bar("Encoding", count, initial=done, unit=" pictures") as progress:
            file.seek(done * row_bytes)
            for start in range(done, count, self._at_once):
                end = min(start + self._at_once, count)
                x = augment(self.pictures.batch(np.arange(start, end)), self.parameters[view][start:end], "bicubic")
                latents = self.encode(x.clamp(-1, 1)).half()
                if not latents.isfinite().all():
                    raise RunError("the autoencoder gave latents that are not finite; check its weights")
                file.write(latents.numpy().tobytes())
                progress.update(len(x))
                if end == count or time.monotonic() - saved_at > SAVING_SECONDS:
                    file.flush()
                    sync(path)
                    counter.write_text(str(end))
                    saved_at = time.monotonic()
