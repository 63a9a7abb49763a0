"""The paper's network and the autoencoder in fp32, beside stock with channels-last: python benchmarks/fp32.py

On a processor with AVX-512, these variables give the figures of one that has only AVX2:
ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 ATEN_CPU_CAPABILITY=avx2
"""

import argparse
import copy
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import diffusers
import peers
import torch
from measuring import print_header, table
from rewrites import ratios, training_step

from ddpm_hf import DDPMPipeline, DDPMScheduler, create_unet
from ddpm_hf.config.training import AUTOENCODER
from ddpm_hf.models import autoencoder
from ddpm_hf.models.execution import convolutions
from ddpm_hf.runtime.allocator import keep_freed_memory

NO_WINOGRAD = partial(patch.multiple, convolutions, WINOGRAD_MIN_TILES=10**9, WINOGRAD_MIN_TRAINING_TILES=10**9)


def sampling(batch):
    pipe = DDPMPipeline(create_unet("cifar10").eval(), DDPMScheduler())
    pipe.set_progress_bar_config(disable=True)
    stock = peers.stock(pipe, copy.deepcopy(pipe.unet).to(memory_format=torch.channels_last))
    steps = max(3, 16 // batch)
    return partial(pipe, batch, None, steps, "pt", sampler="ddpm", precision="fp32"), partial(
        stock, batch, None, steps, "pt"
    )


def coding(direction, shape):
    model = autoencoder.load_autoencoder(AUTOENCODER, None, False)
    stock, x = copy.deepcopy(model).to(memory_format=torch.channels_last), torch.randn(shape)
    theirs = torch.no_grad()(getattr(stock, direction))
    return partial(getattr(autoencoder, direction), model, x), partial(theirs, x.to(memory_format=torch.channels_last))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    diffusers.logging.set_verbosity_error()
    print_header()
    keep_freed_memory()
    jobs = {
        "sample, batch 16": partial(sampling, 16),
        "sample, batch 1": partial(sampling, 1),
        "train, batch 16": lambda: [training_step("cifar10", stock, torch.float32) for stock in (False, True)],
        "encode 4 pictures of 128 pixels": partial(coding, "encode", (4, 3, 128, 128)),
        "decode them": partial(coding, "decode", (4, 4, 16, 16)),
    }
    rows = []
    for name, make in jobs.items():
        ours, stock = make()
        with patch.object(autoencoder, "bf16_or_fp32", lambda device: torch.float32):
            found = ratios(
                {"ours": (nullcontext, ours), "direct": (NO_WINOGRAD, ours), "stock": (nullcontext, stock)}, rounds
            )
        rows.append([name, f"{found['stock']:.2f}x", f"{found['direct']:.2f}x"])
        print(*rows[-1], flush=True)
    table("How many times faster ours is", ["", "Than stock", "Than ours without Winograd"], rows)


if __name__ == "__main__":
    main()
