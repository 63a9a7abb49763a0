"""3x3 convolutions with fewer multiplications (Lavin and Gray 2016), as matrix products, for training on a CPU.

Windows of the picture and the kernel are each mixed into a few terms; one product over the channels for each term
does the work; and a last mix turns the products into a tile of the output.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Pictures go through in pieces of this many values, so that their terms stay in the cache.
PIECE_VALUES = 2**20


def _both_axes(rows: Sequence[Sequence[float]]) -> Tensor:
    along_one = torch.tensor(rows, dtype=torch.float32, device="cpu")
    return torch.kron(along_one, along_one)


class Tiling:
    """One direction of a convolution. Its matrices are given for one axis, and serve both."""

    def __init__(self, window_to_terms: Sequence[Sequence[float]], terms_to_tile: Sequence[Sequence[float]]) -> None:
        self.to_terms, self.to_tile = _both_axes(window_to_terms), _both_axes(terms_to_tile)
        self.window, self.tile = len(window_to_terms[0]), len(terms_to_tile)
        self.stride = self.window - 2

    def terms(self, x: Tensor) -> Tensor:
        """(B, H, W, C) to (terms, tiles, C)."""
        windows = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, self.window, self.stride).unfold(2, self.window, self.stride)
        return _mix(self.to_terms, windows.permute(4, 5, 0, 1, 2, 3))

    def tiles(self, y: Tensor) -> Tensor:
        """(B, H, W, C) seen as (row in the tile, column in the tile, B, tile row, tile column, C)."""
        return y.unflatten(2, (-1, self.tile)).unflatten(1, (-1, self.tile)).permute(2, 4, 0, 1, 3, 5)

    def write(self, products: Tensor, y: Tensor) -> None:
        tiles = self.tiles(y)
        tiles.copy_(_mix(self.to_tile, products).view_as(tiles))


def _mix(matrix: Tensor, parts: Tensor) -> Tensor:
    return (matrix.to(parts.dtype) @ parts.reshape(matrix.shape[1], -1)).view(len(matrix), -1, parts.shape[-1])


class Form(NamedTuple):
    """The gradient is a convolution too; `backward` is its tiling, arranged to use the same kernel terms."""

    kernel_to_terms: Tensor
    forward: Tiling
    backward: Tiling


# F(2x2, 3x3): 16 products for four pixels, in place of 36.
PLAIN = Form(
    _both_axes([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]),
    Tiling([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]], [[1, 1, 1, 0], [0, 1, -1, 1]]),
    Tiling([[0, -1, 0, 1], [0, 1, 1, 0], [0, -1, 1, 0], [1, 0, -1, 0]], [[0, 1, 1, 1], [1, 1, -1, 0]]),
)
# Nearest upsampling first makes each window (a, b, b, c), so the third term vanishes: 9 products in place of 36.
UPSAMPLED = Form(
    _both_axes([[1, 0, 0], [1, 1, 1], [0, 0, 1]]),
    Tiling([[1, -1, 0], [0, 1, 0], [0, -1, 1]], [[1, 1, 0], [0, 1, 1]]),
    Tiling([[0, -1, 0, 1], [0, 1, 1, 0], [1, 0, -1, 0]], [[1, 1, 1]]),
)


class Winograd:
    """For pictures whose sides are multiples of the form's stride."""

    def __init__(self, module: nn.Conv2d, form: Form) -> None:
        self.module, self.form = module, form

    def __call__(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        y = _Convolve.apply(x.permute(0, 2, 3, 1), self.module.weight, self.module.bias, self.form)
        y = y.permute(0, 3, 1, 2)
        return y if plus is None else y + plus


def _pieces(*pictures: Tensor) -> zip:
    size = max(1, PIECE_VALUES // max(part[0].numel() for part in pictures))
    return zip(*(part.split(size) for part in pictures))


def _kernel_terms(weight: Tensor, form: Form, dtype: torch.dtype) -> Tensor:
    """(out, in, 3, 3) to (terms, out, in)."""
    return _mix(form.kernel_to_terms, weight.permute(2, 3, 0, 1).to(dtype, memory_format=torch.contiguous_format))


class _Convolve(torch.autograd.Function):
    """Keeps no terms for the gradient: they are several times the size of what they are made from."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, form: Form) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.form, tiling, kernel = form, form.forward, _kernel_terms(weight, form, x.dtype)
        y = x.new_empty(len(x), *(side * tiling.tile // tiling.stride for side in x.shape[1:3]), len(bias))
        for x_piece, y_piece in _pieces(x, y):
            tiling.write(tiling.terms(x_piece) @ kernel.mT, y_piece)
        return y.add_(bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        tiling, kernel = ctx.form.backward, _kernel_terms(weight, ctx.form, x.dtype)
        of_x, of_kernel = x.new_empty(x.shape), torch.zeros_like(kernel)
        for x_piece, grad_piece, of_x_piece in _pieces(x, grad, of_x):
            terms = tiling.terms(grad_piece)
            tiling.write(terms @ kernel, of_x_piece)
            of_kernel.baddbmm_(terms.mT, _mix(tiling.to_tile.T, tiling.tiles(x_piece)))
        of_taps = _mix(ctx.form.kernel_to_terms.T, of_kernel).unflatten(0, (3, 3)).permute(2, 3, 0, 1)
        return of_x, torch.empty_like(weight).copy_(of_taps), grad.sum((0, 1, 2)), None
