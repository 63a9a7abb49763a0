"""Whether samples repeat training pictures.

A sample is a copy if its nearest training picture is much nearer than the next. That ratio is taken twice. One
compares shapes in any pose and light, as a person recognises a photograph. The other compares pixels in place, for
data such as sprites, in which all shapes repeat. Real pictures come near one another by chance, so a model is accused
only beyond what they do.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.rows import evenly_spaced
from ..models.info import Verdict
from .alignment import band_pass, normalise, refine, shrink, starting_poses, warp

COPY_RATIOS = torch.tensor([0.75, 0.5])  # under which a sample is a copy, by shapes and by pixels
TOLERATED_SHARE = 0.02  # beyond chance
STANDARD_ERRORS = 3
MOST_CHANCE = 0.05  # in repetitive data the ratios are lowered, until no more real pictures fall under them
PROBES = 256

# All pictures are searched by the first principal components of their thumbnails, and a shortlist by the whole
# thumbnails. The best few are then read again, aligned, and compared in detail.
COMPONENTS, SURVEYED, SHORTLIST = 64, 1024, 384
THUMBNAIL_SIDE, THUMBNAIL_BAND = 8, (0.03, 0.15)
DETAIL_SIDE, DETAIL_BAND = 32, (0.015, 0.08)
CANDIDATES = 12
LEAST_OVERLAP = 0.45

# The distance between shapes is √(1 - correlation). Unrelated photographs are about this far apart.
UNRELATED = 0.8
SAME_SHAPES = 0.25
# A training picture with a few others this near, and all the rest that far, is one of several shots of a scene.
SAME_SCENE, OTHER_SCENE, MOST_SHOTS = 0.5, 0.7, 3
# Pixels this close, as a share of the distance between two random pictures, are one picture saved twice.
SAME_PIXELS = 0.08
LEAST_DIFFERENCE = 2 / 127.5

VALUES_AT_ONCE = 2**22
SAMPLES_AT_ONCE = 16
THUMBNAILS_AT_ONCE = 256

Reader = Callable[[np.ndarray], Tensor]  # from indices to (B, C, H, W) on the host


class CopyDetector:
    """Compares samples with the pictures at `indices`, which it reads once.

    `views` has a reader for each way in which training shows them, such as a crop, with the usual one first.
    """

    def __init__(self, views: Sequence[Reader], indices: np.ndarray) -> None:
        self.views = views
        self.indices = indices
        shape = shrink(views[0](indices[:1]), THUMBNAIL_SIDE).shape[1:]
        self.thumbnails = torch.empty(len(views), len(indices), *shape, dtype=torch.float16)
        self.at_once = size = max(1, VALUES_AT_ONCE // views[0](indices[:1]).numel())
        for start in range(0, len(indices), size):
            for view, read in enumerate(views):
                x = shrink(read(indices[start : start + size]), DETAIL_SIDE)
                self.thumbnails[view, start : start + size] = shrink(x, THUMBNAIL_SIDE)
        surveyed = _shapes(self.thumbnails[0, evenly_spaced(len(indices), SURVEYED)])
        self.axes = torch.linalg.svd(surveyed, full_matrices=False).Vh[:COMPONENTS].T
        parts = self.thumbnails.flatten(0, 1).split(THUMBNAILS_AT_ONCE)
        self.components = [F.normalize(_shapes(part) @ self.axes) for part in parts]
        self.probes = evenly_spaced(len(indices), PROBES)
        typical = float(self.thumbnails[0, self.probes].float().var(0, correction=0).mean().mul(2).sqrt())
        self.same = max(LEAST_DIFFERENCE, SAME_PIXELS * typical)

    def ratios(self, x: Tensor, leave_out: bool = False) -> Tensor:
        """Return each sample's ratio by shapes and by pixels, (B, 2). `leave_out` passes over equal pictures."""
        rows = []
        for part in x.split(SAMPLES_AT_ONCE):
            details = shrink(part.float().cpu(), DETAIL_SIDE)
            distances = self._pixel_distances(shrink(details, THUMBNAIL_SIDE))
            is_left_out = distances <= (self.same if leave_out else -1)
            by_pixels = self._pixel_ratios(distances.masked_fill(is_left_out, math.inf))
            first, second, alike = self._nearest_shapes(details, is_left_out)
            by_shapes = first / second.clamp(1e-6, UNRELATED)
            ratios = torch.stack([by_shapes.clamp(max=1), by_pixels], dim=1)
            if leave_out:  # a second shot of one scene is no chance likeness
                ratios[(alike > 0) & (alike <= MOST_SHOTS) & (second > OTHER_SCENE)] = 1
            rows.append(ratios)
        return torch.cat(rows)

    def is_copy(self, ratios: Tensor) -> Tensor:
        """Tell for each sample whether it is a copy."""
        return (ratios < self._limits).any(1)

    def judge(self, ratios: Tensor) -> Verdict:
        """Judge whether more of these samples are copies than chance explains."""
        real = self._real_ratios
        share, chance = ((side < self._limits).double().mean(0) for side in (ratios, real))
        error = (chance * (1 - chance) * (1 / len(ratios) + 1 / len(real))).sqrt()
        is_copying = (share > chance + (STANDARD_ERRORS * error).clamp(min=TOLERATED_SHARE)).any()
        either = [float(self.is_copy(side).double().mean()) for side in (ratios, real)]
        return Verdict(either[0], either[1], len(ratios), bool(is_copying))

    @cached_property
    def _real_ratios(self) -> Tensor:
        return self.ratios(self._details(self.probes), leave_out=True)

    @cached_property
    def _limits(self) -> Tensor:
        return COPY_RATIOS.minimum(self._real_ratios.quantile(MOST_CHANCE, 0, interpolation="higher"))

    def _details(self, places: np.ndarray) -> Tensor:
        """Read pictures by their places among the thumbnails, counted through one view after another."""
        views, rows = np.divmod(places, len(self.indices))
        parts = []
        for view in np.unique(views):
            for indices in batched(self.indices[rows[views == view]], self.at_once):
                parts.append(shrink(self.views[view](np.array(indices)), DETAIL_SIDE))
        return torch.cat(parts)[views.argsort(kind="stable").argsort()]

    def _pixel_distances(self, x: Tensor) -> Tensor:
        """Return each sample's root mean square difference from each picture, (B, N)."""
        parts = self.thumbnails[0].flatten(1).split(VALUES_AT_ONCE // x[0].numel())
        return torch.cat([torch.cdist(x.flatten(1), part.float()) for part in parts], dim=1) / math.sqrt(x[0].numel())

    def _pixel_ratios(self, distances: Tensor) -> Tensor:
        first, nearest = distances.min(1)
        contrast = self.thumbnails[0, nearest].float().var((2, 3), correction=0).mean(1).sqrt()
        # Any number of pictures may be the nearest one saved again, so the next is sought beyond them all.
        second = distances.masked_fill(distances <= first[:, None] + self.same, math.inf).amin(1)
        # With no other picture to go by, one with as much contrast would be about this far.
        second = torch.where(second.isfinite(), second, math.sqrt(2) * contrast)
        is_distinctive = (contrast > self.same) & (second > 2 * self.same) & first.isfinite()
        return torch.where(is_distinctive, first / second, 1.0)

    def _nearest_shapes(self, x: Tensor, is_left_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each sample's distance from its nearest picture and the next, and how many show the same scene."""
        places, poses = self._candidates(x, is_left_out)
        pictures = self._details(places.flatten().numpy())
        samples = x.repeat_interleave(places.shape[1], 0)
        poses = refine(pictures, samples, poses.flatten(0, 1))
        aligned, overlap = warp(band_pass(pictures, DETAIL_BAND), poses)
        distances = _shape_distances(aligned, band_pass(samples, DETAIL_BAND) * overlap)
        distances[overlap.float().mean((1, 2, 3)) < LEAST_OVERLAP] = 1
        distances = distances.view_as(places).masked_fill(is_left_out.gather(1, places % len(self.indices)), math.inf)

        first, nearest = distances.min(1, keepdim=True)
        best = (torch.arange(len(x))[:, None] * places.shape[1] + nearest).expand_as(places).flatten()
        from_best = _shape_distances(aligned * overlap[best], aligned[best] * overlap).view_as(places)
        # A twin is so like the nearest that it would hide a copy at this distance.
        is_twin = (from_best <= (COPY_RATIOS[0] * first).clamp(0.03, SAME_SHAPES)).scatter(1, nearest, True)
        return first[:, 0], distances.masked_fill(is_twin, math.inf).amin(1), (distances < SAME_SCENE).sum(1)

    def _candidates(self, x: Tensor, is_left_out: Tensor) -> tuple[Tensor, Tensor]:
        """Return the places (B, K) of the pictures most like each sample, and their rough poses (B, K, 3, 3)."""
        poses = starting_poses()
        larger = band_pass(shrink(x, 2 * THUMBNAIL_SIDE), THUMBNAIL_BAND)
        moved, _ = warp(larger.flatten(0, 1).expand(len(poses), -1, -1, -1), poses)  # the samples go as channels
        moved = F.adaptive_avg_pool2d(moved, (self.thumbnails.size(3), self.thumbnails.size(4)))
        posed = normalise(moved.unflatten(1, x.shape[:2])).transpose(0, 1)  # (B, poses, values)

        queries = F.normalize(posed @ self.axes, dim=2)
        rough = torch.cat([(queries @ part.T).amax(1) for part in self.components], dim=1)
        rough = rough.view(len(x), len(self.views), -1).amax(1).masked_fill(is_left_out, -math.inf)
        rows = rough.topk(min(SHORTLIST, len(self.indices))).indices

        scores, best = (_shapes(self.thumbnails[:, rows]) @ posed.mT).max(3)  # (views, B, shortlist)
        scores, views = scores.masked_fill(is_left_out.gather(1, rows), -math.inf).max(0)
        chosen = scores.topk(min(CANDIDATES, len(self.indices))).indices
        places, best = views * len(self.indices) + rows, best.gather(0, views[None])[0]
        return places.gather(1, chosen), poses[best.gather(1, chosen)].inverse()


def _shapes(thumbnails: Tensor) -> Tensor:
    return normalise(band_pass(thumbnails.float(), THUMBNAIL_BAND))


def _shape_distances(a: Tensor, b: Tensor) -> Tensor:
    return (1 - torch.linalg.vecdot(normalise(a), normalise(b))).clamp(min=0).sqrt()
