"""Augmentation that the network is told of (Karras et al. 2022), so that none of it shows in samples.

The network learns each transformed distribution under its own parameters. Sampling passes zeros, which mean no
transformation and add nothing to the time embedding, so the exported network needs no extra layer.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.devices import send
from ..runtime.seeds import Purpose, addressed_generator

# Mirror, flip, log2 of the zoom, cos - 1 and sin of the rotation, two shifts, brightness, cos - 1 and sin of the hue.
PARAMETERS = 10
ZOOM_SPREAD = 0.2
SHIFT_SPREAD = 0.125  # of the side
BRIGHTNESS_SPREAD = 0.2

# Each transformation's chance grows with the logarithm of how often a picture has been seen.
FIRST_EPOCH = 50
CHANCE_PER_DOUBLING = 0.08
MAX_CHANCE = 0.6
# Dropout follows in steps, since each new rate must be recorded or compiled anew.
DROPOUT_PER_DOUBLING = 0.0125
MAX_DROPOUT = 0.1

# Latents do not warp as their pictures do, so a latent run encodes more views of each picture as it goes. Their
# number grows with the root of how often a picture has been seen, so that encoding takes a falling share of the time.
# Few pictures are learnt by heart sooner, so they get as many encodings in all as `FEW_PICTURES` would.
FIRST_VIEW_EPOCHS = 24
FEW_PICTURES = 1900
MAX_VIEWS = 16
CROP_SIDES = (0.75, 0.95)  # as shares of the picture's


def _doublings(epochs: float) -> float:
    return math.log2(max(1.0, epochs / FIRST_EPOCH))


def chance_after(epochs: float) -> float:
    return min(MAX_CHANCE, CHANCE_PER_DOUBLING * _doublings(epochs))


def dropout_after(epochs: float) -> float:
    return min(MAX_DROPOUT, DROPOUT_PER_DOUBLING * math.floor(_doublings(epochs)))


def views_after(epochs: float, pictures: int) -> float:
    return min(MAX_VIEWS, math.sqrt(epochs / FIRST_VIEW_EPOCHS * max(1, FEW_PICTURES / pictures)))


def view_parameters(view: int, count: int) -> Tensor:
    """Return a view's parameters, the same in every run. Odd views are mirrored, and all after two are cropped."""
    parameters = torch.zeros(count, PARAMETERS)
    parameters[:, 0] = view % 2
    if view > 1:
        draws = torch.rand(count, 3, generator=addressed_generator(Purpose.VIEWS, 0, view))
        side = CROP_SIDES[0] + draws[:, :1] * (CROP_SIDES[1] - CROP_SIDES[0])
        parameters[:, 2:3] = side.log2() / ZOOM_SPREAD
        parameters[:, 5:7] = (draws[:, 1:] - 0.5) * (1 - side) / SHIFT_SPREAD
    return parameters


def draw_parameters(count: int, chance: float, generator: torch.Generator) -> Tensor:
    """Draw (count, PARAMETERS) on the host. Each transformation has this `chance`."""
    mirror, flip, zoom, turn, shift, brighten, tint = torch.rand(7, count, generator=generator) < chance
    normal = torch.randn(4, count, generator=generator)
    angle, hue = math.pi * (2 * torch.rand(2, count, generator=generator) - 1)
    columns = [
        mirror,
        flip,
        zoom * normal[0],
        turn * (angle.cos() - 1),
        turn * angle.sin(),
        shift * normal[1],
        shift * normal[2],
        brighten * normal[3],
        tint * (hue.cos() - 1),
        tint * hue.sin(),
    ]
    return torch.stack([column.float() for column in columns], dim=1)


def augment(x: Tensor, parameters: Tensor, interpolation: str = "bilinear") -> Tensor:
    """Transform pictures (B, C, H, W) on any device. One whose `parameters` are zero comes back exactly."""
    is_changed = parameters.any(1)
    if not is_changed.any():
        return x
    warps = send(_warps(parameters, *x.shape[2:]), x.device)
    places = F.affine_grid(warps, list(x.shape), align_corners=False)
    moved = F.grid_sample(x, places, interpolation, padding_mode="reflection", align_corners=False)
    colours, rest = moved[:, :3], moved[:, 3:]
    if colours.shape[1] == 3:
        colours = torch.einsum("bij,bjhw->bihw", send(_hue_turns(parameters), x.device), colours)
    colours = colours + send(BRIGHTNESS_SPREAD * parameters[:, 7], x.device).view(-1, 1, 1, 1)
    return torch.where(send(is_changed, x.device).view(-1, 1, 1, 1), torch.cat([colours, rest], dim=1), x)


def _warps(parameters: Tensor, height: int, width: int) -> Tensor:
    """Return the maps (B, 2, 3) from each place in the result to its place in the picture, both on -1..1."""
    mirror, flip, zoom, cos_less_one, sin = parameters[:, :5].T
    cos = cos_less_one + 1
    turn = torch.stack([cos, -sin * height / width, sin * width / height, cos], dim=1).view(-1, 2, 2)
    signs = torch.stack([1 - 2 * mirror, 1 - 2 * flip], dim=1)
    linear = turn * (signs * 2 ** (ZOOM_SPREAD * zoom[:, None]))[:, None]
    sides = torch.tensor([width, height])
    whole_pixels = (SHIFT_SPREAD * parameters[:, 5:7] * sides).round()  # so that a shift alone blurs nothing
    return torch.cat([linear, (2 * whole_pixels / sides)[:, :, None]], dim=2)


def _hue_turns(parameters: Tensor) -> Tensor:
    """Return rotations (B, 3, 3) about the grey axis, by Rodrigues' formula."""
    cross = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    cos_less_one, sin = parameters[:, 8:].T[:, :, None, None]
    return torch.eye(3) + sin * cross - cos_less_one * (cross @ cross)
