"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray 2016), which needs a quarter of the multiplications.

Each 6x6 tile of the input, and each kernel, is taken to 36 points. At each point the channels mix by one matrix
product, and the 36 results give a 4x4 tile of the output. Every transform is a matrix product too.
"""

from collections.abc import Iterator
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


# Along one side, by Toom and Cook's construction: (6, 6), (6, 3) and (4, 6).
OF_INPUT = _evaluation(6).inverse().T.float()
OF_KERNEL = _evaluation(3).float()
OF_OUTPUT = _evaluation(4).T.float()


def _transform(matrix: Tensor, x: Tensor) -> Tensor:
    """Apply `matrix` along both sides of tiles that are laid out as (side, side, ...). The result has three axes."""
    side = matrix.shape[1]
    return matrix @ (matrix @ x.reshape(side, -1)).view(len(matrix), side, -1)


def transform_kernel(weight: Tensor) -> Tensor:
    """Turn (K, C, 3, 3) into (36, C, K)."""
    return _transform(OF_KERNEL, weight.float().permute(2, 3, 1, 0)).view(36, weight.shape[1], len(weight))


def _tiles(x: Tensor, top: int, end: int) -> Tensor:
    """Turn some rows of (B, H, W, C), with the pixels around them, into (36, tiles, C)."""
    padded = F.pad(x[:, max(0, top - 1) : end + 1], (0, 0, 1, 1, int(top == 0), int(end == x.shape[1])))
    rows = OF_INPUT @ padded.flatten(2).unfold(1, 6, 4).mT  # (B, rows of tiles, 6, (W + 2) C)
    tiles = rows.unflatten(3, padded.shape[2:]).unfold(3, 6, 4).permute(2, 5, 0, 1, 3, 4)  # (6, 6, B, rows, W/4, C)
    return (OF_INPUT @ tiles.reshape(6, 6, -1)).view(36, -1, x.shape[3])


def _untile(mixed: Tensor, y: Tensor) -> Tensor:
    """Turn (36, tiles, K) into the rows `y`, (B, H, W, K). Each product is batched so that nothing has to be copied."""
    outputs = y.shape[3]
    rows = mixed.view(6, -1, y.shape[2] // 4 * outputs).transpose(0, 1)  # (6 B H/4, 6, W/4 K)
    columns = (OF_OUTPUT @ rows).view(6, -1, outputs).transpose(0, 1)  # (B H W/4, 6, K)
    return torch.bmm(OF_OUTPUT.expand(len(columns), 4, 6), columns, out=y.view(-1, 4, outputs))


def _by_place(x: Tensor) -> Tensor:
    """View (B, H, W, C) as (4, 4, B, H/4, W/4, C)."""
    return x.unflatten(2, (-1, 4)).unflatten(1, (-1, 4)).permute(2, 4, 0, 1, 3, 5)


def _parts(x: Tensor) -> Iterator[tuple[slice, int, int]]:
    """Yield each part's pictures, its first row, and the row after its last."""
    count, height, width, _ = x.shape
    rows = 4 * max(1, PART_TILES // (width // 4))
    pictures = max(1, rows // height)
    for first, top in product(range(0, count, pictures), range(0, height, rows)):
        yield slice(first, first + pictures), top, min(height, top + rows)


class Winograd(torch.autograd.Function):
    """The convolution of x (B, H, W, C) with a transformed kernel, and a bias. H and W are multiples of 4."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        y = x.new_empty(*x.shape[:3], kernel.shape[2])
        for pictures, top, end in _parts(y):
            _untile(torch.bmm(_tiles(x[pictures], top, end), kernel), y[pictures, top:end]).add_(bias)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        x, kernel = ctx.saved_tensors
        count, height, width, outputs = of_y.shape
        of_x, of_kernel = x.new_zeros(count, height + 4, width + 4, kernel.shape[1]), torch.empty_like(kernel)
        for number, (pictures, top, end) in enumerate(_parts(of_y)):
            of_mixed = _transform(OF_OUTPUT.T, _by_place(of_y[pictures, top:end])).view(36, -1, outputs)
            of_kernel.baddbmm_(_tiles(x[pictures], top, end).mT, of_mixed, beta=int(number > 0))
            of_tiles = _transform(OF_INPUT.T, torch.bmm(of_mixed, kernel.mT))
            of_tiles = of_tiles.view(6, 6, -1, (end - top) // 4, width // 4, kernel.shape[1])
            # A tile's last two rows and columns are the first two of its neighbours.
            places = _by_place(of_x[pictures, top : end + 4])
            places[:, :, :, :-1, :-1] += of_tiles[:4, :4]
            places[:2, :, :, 1:, :-1] += of_tiles[4:, :4]
            places[:, :2, :, :-1, 1:] += of_tiles[:4, 4:]
            places[:2, :2, :, 1:, 1:] += of_tiles[4:, 4:]
        return of_x[:, 1 : height + 1, 1 : width + 1].contiguous(), of_kernel, of_y.sum((0, 1, 2))
