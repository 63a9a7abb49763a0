"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray 2016), which needs a quarter of the multiplications.

Each 6x6 tile of the input, and each kernel, is taken to 36 points. At each point the channels mix by one matrix
product, and the 36 results give a 4x4 tile of the output. Every transform is a matrix product too.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

# Where the polynomials are evaluated, beside infinity. Reciprocal pairs round less than 0, ±1 and ±2 do.
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
# A batch goes through in parts of about so many tiles, whose temporaries stay in the cache.
PART_TILES = 128


def _evaluation(terms: int) -> Tensor:
    """Return the matrix that evaluates a polynomial of so many terms at the points."""
    return torch.from_numpy(np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]]))


def _along_both_sides(matrix: Tensor) -> Tensor:
    """Turn the transform of a row into that of a flattened square."""
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


# By Toom and Cook's construction: (36, 36), (36, 9) and (16, 36).
OF_INPUT = _along_both_sides(_evaluation(6).inverse().T)
OF_KERNEL = _along_both_sides(_evaluation(3))
OF_OUTPUT = _along_both_sides(_evaluation(4).T)


def transform_kernel(weight: Tensor) -> Tensor:
    """Turn (K, C, 3, 3) into (36, K, C)."""
    return (OF_KERNEL @ weight.float().permute(2, 3, 0, 1).reshape(9, -1)).view(36, *weight.shape[:2])


def _transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Apply `matrix` to the pixels or points of each tile. Channels come last, and the result has three axes."""
    tiles = tiles.reshape(-1, matrix.shape[1], tiles.shape[-1])
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles)


def _tiles(x: Tensor, side: int = 4) -> Tensor:
    """View (B, H, W, C) as (B, rows, columns, side, side, C), with a tile at every fourth pixel."""
    return x.unfold(1, side, 4).unfold(2, side, 4).movedim(3, 5)


def _points(x: Tensor, top: int, end: int) -> Tensor:
    """Turn some rows of (B, H, W, C), with the pixels around them, into (tiles, 36, C)."""
    padded = F.pad(x[:, max(0, top - 1) : end + 1], (0, 0, 1, 1, int(top == 0), int(end == x.shape[1])))
    return _transform(OF_INPUT, _tiles(padded, 6))


def _mix(points: Tensor, matrices: Tensor) -> Tensor:
    """Multiply (tiles, 36, C) by each point's own matrix, (36, C, K)."""
    return torch.bmm(points.transpose(0, 1), matrices).transpose(0, 1)


def _parts(x: Tensor) -> Iterator[tuple[slice, int, int]]:
    """Yield each part's pictures, its first row, and the row after its last."""
    count, height, width, _ = x.shape
    rows = 4 * max(1, PART_TILES // (width // 4))
    pictures = max(1, rows // height)
    for first, top in product(range(0, count, pictures), range(0, height, rows)):
        yield slice(first, first + pictures), top, min(height, top + rows)


def convolve(x: Tensor, mix: Callable[[Tensor], Tensor], bias: Tensor) -> Tensor:
    """Convolve x (B, H, W, C), whose sides are multiples of 4. `mix` applies the transformed kernel to points."""
    y = x.new_empty(*x.shape[:3], len(bias))
    for pictures, top, end in _parts(y):
        tiles = _tiles(y[pictures, top:end])
        mixed = mix(_points(x[pictures], top, end))
        torch.add(_transform(OF_OUTPUT, mixed).view_as(tiles), bias, out=tiles)
    return y


class Winograd(torch.autograd.Function):
    """`convolve` with a transformed kernel, and its gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        return convolve(x, partial(_mix, matrices=kernel.mT), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        x, kernel = ctx.saved_tensors
        count, height, width, channels = x.shape
        of_x, of_kernel = x.new_zeros(count, height + 2, width + 2, channels), torch.empty_like(kernel)
        for number, (pictures, top, end) in enumerate(_parts(x)):
            of_mixed = _transform(OF_OUTPUT.T, _tiles(of_y[pictures, top:end]))
            points = _points(x[pictures], top, end)
            of_kernel.baddbmm_(of_mixed.permute(1, 2, 0), points.transpose(0, 1), beta=int(number > 0))
            places = _tiles(of_x[pictures, top : end + 2], 6)
            of_tiles = _transform(OF_INPUT.T, _mix(of_mixed, kernel)).view_as(places)
            # A tile's last two rows and columns are the first two of its neighbours, so they are added apart.
            for rows, columns in product((slice(4), slice(4, 6)), repeat=2):
                places[..., rows, columns, :] += of_tiles[..., rows, columns, :]
        return of_x[:, 1:-1, 1:-1].contiguous(), of_kernel, of_y.sum((0, 1, 2))
