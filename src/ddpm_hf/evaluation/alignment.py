"""Laying one picture over another, however it is mirrored, turned, shifted or zoomed.

A pose is a 3x3 matrix from a place in the result to a place in the picture. Places and blurs are measured from the
centre, in units of the picture's side. Pictures are (..., C, H, W).
"""

import math
from functools import cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

# A band keeps the shapes between two sizes, given as the radii of two blurs. It drops brightness and noise.
Band = tuple[float, float]
ALIGNED_BAND = (0.03, 0.12)
ALIGNED_SIDE = 16
ITERATIONS = 6
LARGEST_STEP = 0.1
DAMPING = 1e-3
RELATIVE_DAMPING = 1e-5  # a constant alone is lost in rounding beside large values, as in an untrained model's latents

# Any pose that training teaches lies near enough to one of these for `refine` to reach it.
TURNS = 24
SHIFTS = [sixteenths / 16 for sixteenths in range(-4, 5)]
ZOOMS = (0.8, 1.25)


def shrink(x: Tensor, side: int) -> Tensor:
    """Average pictures down to about `side` squared pixels. Smaller ones stay as they are."""
    height, width = x.shape[-2:]
    scale = min(1.0, side / math.sqrt(height * width))
    size = max(1, round(height * scale)), max(1, round(width * scale))
    return F.adaptive_avg_pool2d(x.flatten(0, -4), size).unflatten(0, x.shape[:-3])


def band_pass(x: Tensor, band: Band) -> Tensor:
    """Return the difference of two Gaussian blurs."""
    blurred = []
    for radius in band:
        rows, columns = ((-((axis[:, None] - axis) / radius).square() / 2).softmax(1) for axis in _axes(x))
        blurred.append(rows @ x @ columns.T)
    return blurred[0] - blurred[1]


def normalise(x: Tensor) -> Tensor:
    """Turn pictures into vectors of length 1, whose products are correlations."""
    return F.normalize(x.flatten(-3), dim=-1, eps=1e-4)


@cache
def starting_poses() -> Tensor:
    """Return (P, 3, 3): quarter turns with every shift or zoom, and every turn alone. Each is also mirrored."""
    quarters = range(0, TURNS, TURNS // 4)
    moves: list[tuple[float, ...]] = [
        *product([0], [1], SHIFTS, SHIFTS),
        *product(quarters[1:], [1], SHIFTS[::2], SHIFTS[::2]),
    ]
    moves += product(quarters, ZOOMS, [0], [0])
    moves += [(turn, 1, 0, 0) for turn in range(TURNS) if turn not in quarters]
    turn, zoom, right, down = torch.tensor(moves).T
    angle = 2 * math.pi * turn / TURNS
    poses = _pose(zoom * angle.cos(), zoom * angle.sin(), right, down)
    return torch.cat([poses, poses * torch.tensor([-1, 1, 1])])


def warp(x: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
    """Put pictures (B, C, H, W) in `poses` (B, 3, 3). Also returns where each shows its picture, (B, 1, H, W)."""
    height, width = _extent(x)
    to_grid = torch.tensor([2 / width, 2 / height, 1])
    grid = F.affine_grid((to_grid[:, None] * poses / to_grid)[:, :2], list(x.shape), align_corners=False)
    overlap = (grid.abs() < 1).all(-1)[:, None]
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False) * overlap, overlap


def refine(x: Tensor, targets: Tensor, poses: Tensor) -> Tensor:
    """Improve the `poses` in which pictures match their targets, by Gauss-Newton steps (Lucas and Kanade 1981)."""
    x, targets = (band_pass(shrink(side, ALIGNED_SIDE), ALIGNED_BAND) for side in (x, targets))
    if min(x.shape[2:]) < 2:  # there is no gradient to follow
        return poses
    rows, columns = _axes(x)
    down, right = torch.gradient(targets, spacing=(rows, columns), dim=(2, 3))
    zooming = right * columns + down * rows[:, None]
    turning = down * columns - right * rows[:, None]
    slopes = torch.stack([zooming, turning, right, down], dim=1)  # (B, 4, C, H, W)
    for _ in range(ITERATIONS):
        moved, overlap = warp(x, poses)
        wanted = (targets * overlap).flatten(1)
        error = wanted - normalise(moved) * wanted.norm(dim=1, keepdim=True)
        jacobian = (slopes * overlap[:, None]).flatten(2)
        damping = DAMPING + RELATIVE_DAMPING * jacobian.square().sum((1, 2), keepdim=True)
        step = torch.linalg.solve(jacobian @ jacobian.mT + damping * torch.eye(4), jacobian @ error[:, :, None])
        zoom, turn, *shift = step[:, :, 0].clamp(-LARGEST_STEP, LARGEST_STEP).T
        poses = poses @ _pose(1 + zoom, turn, *shift)
    return poses


def _pose(cos: Tensor, sin: Tensor, right: Tensor, down: Tensor) -> Tensor:
    zero = torch.zeros_like(cos)
    return torch.stack([cos, -sin, right, sin, cos, down, zero, zero, zero + 1], dim=1).view(-1, 3, 3)


def _extent(x: Tensor) -> tuple[float, float]:
    """Return a picture's height and width, scaled so that their product is 1."""
    height = math.sqrt(x.shape[-2] / x.shape[-1])
    return height, 1 / height


def _axes(x: Tensor) -> list[Tensor]:
    """Return the places of the rows, and of the columns."""
    return [((torch.arange(count) + 0.5) / count - 0.5) * length for count, length in zip(x.shape[-2:], _extent(x))]
