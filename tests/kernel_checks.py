"""Our Triton kernels against float64 PyTorch. On a GPU the tests call these; elsewhere Triton's interpreter does."""

import copy

import torch
import torch.nn.functional as F
from support import randomise, relative_error, seeded

from ddpm_hf import create_unet
from ddpm_hf.models.execution import fused
from ddpm_hf.models.execution.convolutions import Mode
from ddpm_hf.models.execution.rewrite import RewrittenUNet

# (B, C, H, W), groups, rows of the shift: odd groups, ragged tiles, several chunks, and a single pixel.
NORMS = [((2, 32, 4, 4), 8, 2), ((1, 96, 19, 17), 8, 1), ((3, 10, 3, 5), 2, 0), ((2, 128, 1, 1), 1, 2)]
# One of `UNet2DModel`'s own widths, and groups that are wider than a slab.
NORMS += [((1, 672, 3, 3), 32, 1), ((1, 400, 2, 2), 2, 0)]


def compare(ours, theirs, leaves, tolerance):
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    results = []
    for function, inputs in ((ours, [leaf.requires_grad_() for leaf in leaves]), (theirs, exact)):
        y = function(*inputs)
        results.append((y, *torch.autograd.grad(y, inputs, draw(y.shape, y.device, 9).to(y.dtype))))
    for got, expected in zip(*results, strict=True):
        assert relative_error(got.double(), expected) < tolerance


def draw(shape, device, seed):
    return torch.randn(shape, generator=seeded(seed)).to(device)


def check_norm(shape, groups, shifts, silu, device, dtype, tolerance):
    def ours(x, weight, bias, shift=None):
        return fused.GroupNorm.apply(x, shift, weight, bias, groups, 1e-5, silu)

    def theirs(x, weight, bias, shift=None):
        y = F.group_norm(x if shift is None else x + shift[:, :, None, None], groups, weight, bias, 1e-5)
        return F.silu(y) if silu else y

    leaves = [(draw(shape, device, 0) + 1).to(dtype), draw(shape[1], device, 1), draw(shape[1], device, 2)]
    compare(ours, theirs, leaves + [draw((shifts, shape[1]), device, 3)] * bool(shifts), tolerance)


def check_layers(device, dtype, tolerance):
    for number, case in enumerate(NORMS):
        check_norm(*case, number != 2, device, dtype, tolerance)
    y, plus = (draw((2, 3, 21, 19), device, seed).to(dtype) for seed in (0, 1))
    compare(
        fused.AddBias.apply,
        lambda y, bias, plus: y + bias[:, None, None] + plus,
        [y, draw(3, device, 2), plus],
        tolerance,
    )


def check_network(device):
    unet = randomise(create_unet("tiny", 4, block_out_channels=(16, 32))).to(device)
    stock = copy.deepcopy(unet)
    x, t = draw((2, 3, 4, 4), device, 0), torch.tensor([3, 700], device=device)
    rewritten = RewrittenUNet(unet, Mode(torch.float32, training=True, fused=True))
    results = []
    for network, y in ((unet, rewritten(x, rewritten.embed(t, None))), (stock, stock(x, t).sample)):
        results.append((y, *torch.autograd.grad(y.sin().sum(), list(network.parameters()))))
    torch.testing.assert_close(*results, atol=3e-4, rtol=1e-3)


if __name__ == "__main__":
    check_layers("cpu", torch.float32, 1e-5)
    check_network("cpu")
    print("checked")
