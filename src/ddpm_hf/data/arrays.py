"""What an array's axes mean: one picture, a stack of pictures, or the bands of one."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..config.options import CHANNEL_COUNTS
from ..errors import InputError, flag
from .splits import SPLIT_NAMES

# Files that all hold the same few planes may each be one picture's bands.
FEW_PLANES = 32
FEW_CLASSES = 3
# A folder of single pictures has more arrays than this. Fewer may be matrices with a flattened picture in each row.
FEW_MATRICES = 16
LEAST_FLAT_SIDE = 8
LONGEST_ASPECT = 8

Shape = tuple[int, ...]


def is_one_picture(shape: Shape, channels: int | None) -> bool:
    """Tell a picture from a stack. `channels` is what the user or the model says that the pictures have."""
    if len(shape) != 3:
        return len(shape) == 2
    return shape[2] in (*CHANNEL_COUNTS, channels) or shape[0] == channels


def check_planes(stacks: dict[str, Shape], channels: int | None) -> None:
    """Refuse stacks whose planes may as well be bands, unless `channels` has settled that."""
    if channels or not stacks:
        return
    shapes = list(stacks.values())
    axes = [-1] * all(2 * last < min(first, middle) or last < first == middle for first, middle, last in shapes)
    # A lone stack is the data, and a few that differ in more than a number are named for their classes.
    names = {re.sub(r"[\W\d_]+", "", Path(name).stem) for name in stacks}
    axes += [0] * (len(stacks) > 1 and (len(names) == 1 or len(names) > FEW_CLASSES))
    for counts in ({shape[axis] for shape in shapes} for axis in axes):
        if len(counts) == 1 and 1 < (count := min(counts)) <= FEW_PLANES:
            raise InputError(
                f"{next(iter(stacks))} has the shape {shapes[0]}. If such a file is one picture with {count} bands, "
                f"pass {flag('channels', count)}. If it is a stack of grey pictures, pass {flag('channels', 1)}"
            )


def check_matrices(name: str, shapes: Sequence[Shape]) -> None:
    """Refuse a few 2-D arrays such as `name` whose rows look like flattened pictures."""
    if len(shapes) >= FEW_MATRICES:
        return
    for rows, columns in shapes:
        sides = {depth: math.isqrt(columns // depth) for depth in (1, 3)}
        squares = [(side, side, depth) for depth, side in sides.items() if depth * side**2 == columns]
        squares = [square for square in squares if square[0] >= LEAST_FLAT_SIDE and rows != columns]
        if squares or max(rows, columns) > LONGEST_ASPECT * min(rows, columns):
            wanted = f"({rows}, {', '.join(map(str, squares[0]))})" if squares else "(N, H, W, C)"
            raise InputError(
                f"{name} is a matrix of {rows:,} by {columns:,}. If each row is a flattened picture, reshape it to "
                f"{wanted}, or channels first if it was stored so. If it is one picture, reshape it to "
                f"({rows}, {columns}, 1)"
            )


def name_columns(arrays: dict[str, np.ndarray]) -> dict[str, str]:
    """Name the column that each stack of one split belongs to. Parts of a column differ only in numbers."""
    names = {member: member.removesuffix(".npy") for member in arrays}
    words = {member: set(re.findall(r"[^\W\d_]+", name.lower())) - SPLIT_NAMES for member, name in names.items()}
    kinds = {(frozenset(words[member]), array.shape[1:], array.dtype) for member, array in arrays.items()}
    is_unnamed_pair = sorted(names.values()) == ["arr_0", "arr_1"] and len({len(a) for a in arrays.values()}) == 1
    return names if len(kinds) > 1 or is_unnamed_pair else {}
