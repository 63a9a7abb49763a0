"""Pictures encoded once into a memory-mapped file. Encoding that is interrupted goes on where it stopped."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xxhash
from filelock import FileLock
from torch import Tensor

from ..errors import RunError
from ..runtime.progress import progress_bar
from ..runtime.storage import cache_root, sync
from .cache import Pictures
from .rows import evenly_spaced

LATENT_TYPE = np.float16
PIXELS_AT_ONCE = 2**19
SAVING_SECONDS = 10
SURVEYED = 1024


@dataclass(frozen=True)
class Latents:
    values: np.ndarray  # (N, 1 or 2, C, H, W): of each picture, and perhaps of its mirror image
    scale: float = 1.0

    def batch(self, indices: np.ndarray, is_mirrored: np.ndarray | bool = False) -> Tensor:
        return torch.from_numpy(self.values[indices, np.asarray(is_mirrored, int)]).float() * self.scale

    def views(self) -> list[Callable[[np.ndarray], Tensor]]:
        """Readers of the latents, and of those of any mirror images."""
        return [partial(self.batch, is_mirrored=bool(side)) for side in range(self.values.shape[1])]

    def spread(self) -> float:
        """The root mean square, from a sample."""
        indices = evenly_spaced(len(self.values), SURVEYED)
        return float(self.batch(indices).square().mean().sqrt())


def encode_once(
    pictures: Pictures,
    encode: Callable[[Tensor], Tensor],
    identity: str,
    shape: tuple[int, int, int],
    mirrors: bool,
    cache_dir: str | Path | None,
) -> Latents:
    """`encode` maps a batch on the host to latents of `shape`. Its `identity` changes whenever they would."""
    whole = (len(pictures), 1 + mirrors, *shape)
    root = cache_root(cache_dir) / "latents"
    root.mkdir(parents=True, exist_ok=True)
    path = root / xxhash.xxh3_128_hexdigest(f"{pictures.digest} {pictures.shape} {identity} {whole}".encode())
    with FileLock(f"{path}.lock"):
        _fill(path, pictures, encode, whole)
    return Latents(np.memmap(path, LATENT_TYPE, "r", shape=whole))


def _fill(path: Path, pictures: Pictures, encode: Callable[[Tensor], Tensor], whole: tuple[int, ...]) -> None:
    """A file beside `path` counts the rows that are safely on disk."""
    counter = path.with_suffix(".done")
    row_bytes = math.prod(whole[1:]) * np.dtype(LATENT_TYPE).itemsize
    done = 0
    with suppress(OSError, ValueError):
        counted = int(counter.read_text())
        done = counted if counted * row_bytes <= path.stat().st_size else 0
    if done == len(pictures):
        return
    size = max(1, PIXELS_AT_ONCE // math.prod(pictures.size))
    saved_at = time.monotonic()
    with path.open("ab") as file, progress_bar("Encoding", len(pictures), initial=done, unit=" pictures") as progress:
        file.truncate(done * row_bytes)
        for start in range(done, len(pictures), size):
            x = pictures.batch(np.arange(start, min(start + size, len(pictures))))
            latents = torch.stack([encode(side) for side in (x, x.flip(3))[: whole[1]]], dim=1).half()
            if not latents.isfinite().all():
                raise RunError("the autoencoder gave latents that are not finite; check its weights")
            file.write(latents.numpy().tobytes())
            progress.update(len(x))
            if start + len(x) == len(pictures) or time.monotonic() - saved_at > SAVING_SECONDS:
                file.flush()
                sync(path)
                counter.write_text(str(start + len(x)))
                saved_at = time.monotonic()
