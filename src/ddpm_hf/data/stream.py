"""The endless, shuffled order of training pictures. Any position in it can be reached directly."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..images import from_pixels
from ..runtime.devices import send
from ..runtime.seeds import Purpose, addressed_seed
from .training_set import TrainingSet


@lru_cache(maxsize=2)
def _epoch(seed: int, epoch: int, count: int) -> np.ndarray:
    """(count, 3): each place's rank in the shuffle, its draw for the flip and its draw for the crop."""
    random = np.random.default_rng(addressed_seed(Purpose.ORDER, seed, epoch))
    return np.column_stack([random.permutation(count), random.random((count, 2))])


class PictureStream:
    """Epochs follow one another without a gap, so every batch is full, even one larger than the data."""

    def __init__(self, data: TrainingSet, seed: int, flip: bool, device: torch.device) -> None:
        self.pictures = pictures = data.pictures
        self.latents = data.latents
        self.indices = data.indices
        self.seed = seed
        self.flip = flip
        self.device = device
        self.resident: Tensor | None = None
        is_plain = pictures.rows.dtype == np.uint8 and (pictures.extents == pictures.size).all() and not self.latents
        if device.type == "cuda" and is_plain and pictures.rows.nbytes < torch.cuda.mem_get_info(device)[0] / 8:
            self.resident = pictures.pixels(np.arange(len(pictures))).to(device)

    def batch(self, position: int, size: int) -> tuple[Tensor, Tensor]:
        """Pictures in [-1, 1], or their latents, on the device, and their labels on the host."""
        count = len(self.indices)
        draws = np.stack([_epoch(self.seed, at // count, count)[at % count] for at in range(position, position + size)])
        return self._fetch(draws)

    def peers(self, number: int, size: int) -> tuple[Tensor, Tensor]:
        """Like `batch`, but independent draws with replacement, outside the order."""
        random = np.random.default_rng(addressed_seed(Purpose.PEERS, self.seed, number))
        return self._fetch(np.column_stack([random.integers(len(self.indices), size=size), random.random((size, 2))]))

    def _fetch(self, draws: np.ndarray) -> tuple[Tensor, Tensor]:
        indices = self.indices[draws[:, 0].astype(int)]
        labels = torch.from_numpy(self.pictures.labels[indices])
        is_mirrored = (draws[:, 1] < 0.5) & self.flip
        if self.latents:
            return self._send(self.latents.batch(indices, is_mirrored)), labels
        if self.resident is None:
            pixels = self._send(self.pictures.pixels(indices, draws[:, 2]))
        else:
            pixels = self.resident[self._send(torch.from_numpy(indices))]
        x = from_pixels(pixels)
        if self.flip:
            x = torch.where(self._send(torch.from_numpy(is_mirrored)).view(-1, 1, 1, 1), x.flip(3), x)
        return x, labels

    def _send(self, tensor: Tensor) -> Tensor:
        return send(tensor, self.device)
