"""The endless, shuffled order of training pictures. Any position in it can be reached directly."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..images import from_pixels
from ..images.degradation import degrade
from ..models.conditioning import Conditioning
from ..runtime.devices import send
from ..runtime.seeds import Purpose, addressed_seed
from .training_set import TrainingSet

# Pictures in [-1, 1] or their latents, on the device. Labels and clusters are on the host.
Drawn = tuple[Tensor, Conditioning]


@lru_cache(maxsize=2)
def _epoch(seed: int, epoch: int, count: int) -> np.ndarray:
    """Shuffle an epoch. Each of its `count` rows has a picture's rank, a draw for its flip and a draw for its crop."""
    random = np.random.default_rng(addressed_seed(Purpose.ORDER, seed, epoch))
    return np.column_stack([random.permutation(count), random.random((count, 2))])


class PictureStream:
    """Epochs follow one another without a gap, so every batch is full, even one larger than the data."""

    def __init__(self, data: TrainingSet, seed: int, flip: bool, device: torch.device, degraded_share: float) -> None:
        self.data = data
        pictures = data.pictures
        self.seed = seed
        self.flip = flip
        self.device = device
        self.pairing = pairing = data.source.pairing
        can_degrade = pairing and pairing.window and pictures.rows.dtype == np.uint8 and pictures.channels in (1, 3)
        self.degraded_share = degraded_share if can_degrade and not self.data.conditions else 0
        self.resident: Tensor | None = None
        is_plain = pictures.rows.dtype == np.uint8 and bool((pictures.extents == pictures.size).all())
        is_plain = is_plain and not (self.data.latents or can_degrade)
        if device.type == "cuda" and is_plain and pictures.rows.nbytes < torch.cuda.mem_get_info(device)[0] / 8:
            self.resident = pictures.pixels(np.arange(len(pictures))).to(device)

    def batch(self, position: int, size: int) -> Drawn:
        count = len(self.data.indices)
        draws = np.stack([_epoch(self.seed, at // count, count)[at % count] for at in range(position, position + size)])
        return self._fetch(draws, is_augmented=True)

    def references(self, number: int, size: int) -> Drawn:
        """Draw a reference batch: independent pictures, with replacement, outside the order."""
        random = np.random.default_rng(addressed_seed(Purpose.REFERENCES, self.seed, number))
        draws = np.column_stack([random.integers(len(self.data.indices), size=size), random.random((size, 2))])
        return self._fetch(draws, is_augmented=False)

    def _fetch(self, draws: np.ndarray, is_augmented: bool) -> Drawn:
        """Read the pictures of `draws`. Only if `is_augmented` may latents come from further views."""
        indices = self.data.indices[draws[:, 0].astype(int)]
        cluster = None if self.data.clusters is None else torch.from_numpy(self.data.clusters[indices])
        given = Conditioning(torch.from_numpy(self.data.pictures.labels[indices]), cluster=cluster)
        if latents := self.data.latents:
            views = latents.choose_views(indices, draws[:, 1], None if is_augmented else 1 + self.flip)
            if is_augmented:
                parameters = torch.stack([latents.parameters[view][index] for index, view in zip(indices, views)])
                parameters[:, 0] *= not self.flip  # with flips, a mirror image counts as a picture like any other
                given = given._replace(augmentation=self._send(parameters))
            return self._send(latents.batch(indices, views)), given
        is_mirrored = (draws[:, 1] < 0.5) & self.flip
        positions = draws[:, 2]
        if self.pairing and self.pairing.window:  # a crop moves along both sides, by the draw's first and later digits
            positions = np.column_stack([positions, positions * 2**20 % 1])
        if self.resident is None:
            pixels = self.data.pictures.pixels(indices, positions)
        else:
            pixels = self.resident[self._send(torch.from_numpy(indices))]
        conditions = None
        if self.data.conditions:
            conditions = from_pixels(self._send(self.data.conditions.pixels(indices, positions)))
        elif self.pairing and self.degraded_share:
            random = np.random.default_rng((draws[:, 2] * 2**53).astype(np.int64))
            conditions = self._send(degrade(self.pairing.derive(from_pixels(pixels)), self.degraded_share, random))
        x0 = self._mirrored(from_pixels(self._send(pixels)), is_mirrored)
        return x0, given._replace(image=None if conditions is None else self._mirrored(conditions, is_mirrored))

    def _mirrored(self, x: Tensor, is_mirrored: np.ndarray) -> Tensor:
        mask = torch.from_numpy(is_mirrored).view(-1, 1, 1, 1)
        return torch.where(self._send(mask), x.flip(3), x) if self.flip else x

    def _send(self, tensor: Tensor) -> Tensor:
        return send(tensor, self.device)
