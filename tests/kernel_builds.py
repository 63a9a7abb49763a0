"""Compiles our Triton kernels for a GPU that need not be there: python kernel_builds.py CAPABILITY DTYPE

A network makes the launches, so the kernels get the arguments of a real step. It prints each distinct kernel.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from diffusers import UNet2DModel
from triton.backends.compiler import GPUTarget

from ddpm_hf.models.execution.convolutions import Mode
from ddpm_hf.models.execution.rewrite import RewrittenUNet


def main(capability, dtype):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    built, run = set(), triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        built.add(run(kernel, *args, warmup=True, **kwargs))

    triton.JITFunction.run = compile_only
    # The first of `UNet2DModel`'s default widths, which is no power of two.
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(4, block_out_channels=[224], layers_per_block=1, **blocks)
    network = RewrittenUNet(unet, Mode(dtype, training=True, fused=True))
    network(torch.zeros(1, 3, 4, 4), network.embed(torch.tensor([0]), None)).sum().backward()
    print(*sorted(kernel.name for kernel in built if kernel.asm["cubin"]))


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]))
