"""What the CPU rewrites gain in bf16, alone and in sets, and all of them beside stock: python benchmarks/rewrites.py"""

import argparse
import ctypes
import random
import statistics
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import diffusers
import peers
import torch
import torch.nn.functional as F
from measuring import print_header, seconds, table

from ddpm_hf import DDPMPipeline, DDPMScheduler, create_unet
from ddpm_hf.models.execution import TrainableUNet, convolutions, inference, norms, rewrite
from ddpm_hf.runtime import allocator

M_MMAP_THRESHOLD = -3
# Where glibc's own thresholds end up once large blocks have been freed.
USUAL_ALLOCATOR = {allocator.M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, allocator.M_TRIM_THRESHOLD: 2**26}


def plain_upsampling(module, mode):
    size = mode.size and (mode.size[0], 2 * mode.size[1], 2 * mode.size[2])
    convolve = convolutions.convolution(module, replace(mode, size=size))
    return lambda x: convolve(F.interpolate(x, scale_factor=2.0))


@contextmanager
def usual_allocator():
    for parameter, value in USUAL_ALLOCATOR.items():
        ctypes.CDLL(None).mallopt(parameter, value)
    ctypes.CDLL(None).malloc_trim(0)
    yield
    allocator.keep_freed_memory()


@contextmanager
def together(*switches):
    with ExitStack() as stack:
        for switch in switches:
            stack.enter_context(switch())
        yield


# How to turn each one off.
UPSAMPLING = partial(patch.object, rewrite, "upsampling_convolution", plain_upsampling)
FOLDING = partial(patch.object, rewrite, "can_fold", lambda module: False)
NORM = partial(patch.object, norms, "AFFINE_MIN_VALUES", float("inf"))
DROPOUT = partial(patch.object, rewrite, "_dropout", F.dropout)
PACKING = partial(patch.object, inference, "runs_packed", lambda *about: False)
SWITCHES = {
    "nothing, to show the noise": nullcontext,
    "folded attention": FOLDING,
    "that and 16-bit dropout": partial(together, FOLDING, DROPOUT),
    "those and the affine norm": partial(together, FOLDING, DROPOUT, NORM),
    "those and transposed upsampling": partial(together, FOLDING, DROPOUT, NORM, UPSAMPLING),
    "those and packed weights": partial(together, FOLDING, DROPOUT, NORM, UPSAMPLING, PACKING),
}


def training_step(preset, stock=False, dtype=torch.bfloat16):
    """The paper's step at batch 16, with fused Adam and an average."""
    unet = create_unet(preset).train().to(memory_format=torch.channels_last)
    network = (lambda x, t: unet(x, t).sample) if stock else TrainableUNet(unet, dtype)
    parameters = list(unet.parameters())
    averages = [parameter.detach().clone() for parameter in parameters]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    x, t = torch.randn(16, 3, 32, 32), torch.randint(1000, (16,))

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            output = network(x, t)
        (output.float() - x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(averages, parameters, 0.01)

    return step


def sampling_job(unet, batch, steps, stock=False):
    pipe = DDPMPipeline(unet, DDPMScheduler(timestep_spacing="trailing"))
    pipe.set_progress_bar_config(disable=True)
    call = peers.stock_bf16(pipe) if stock else partial(pipe, sampler="ddpm")
    return partial(call, batch, None, steps, "pt")


def ratios(jobs, rounds, settles=False):
    """Each (switch, job)'s time over the first's: the median over rounds, which run in random order."""
    times = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name in random.sample(list(jobs), len(jobs)):
            switch, job = jobs[name]
            with switch():
                if settles:
                    job()
                times[name].append(seconds(job))
    first, *others = times
    return {name: statistics.median(a / b for a, b in zip(times[name][1:], times[first][1:])) for name in others}


def measure(switches, make_job, stock, rounds):
    ours = make_job()
    found = ratios({"all": (nullcontext, ours)} | {name: (off, make_job()) for name, off in switches.items()}, rounds)
    whole = {"all": (nullcontext, ours), "the allocator": (usual_allocator, ours), "stock": (usual_allocator, stock)}
    return found | ratios(whole, max(3, rounds // 2), settles=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="for cifar10; tiny gets four times as many")
    rounds = parser.parse_args().rounds
    diffusers.logging.set_verbosity_error()
    print_header()
    allocator.keep_freed_memory()
    columns = {}
    for preset, turns, jobs in (("tiny", 4 * rounds, ((1, 10), (64, 2))), ("cifar10", rounds, ((1, 10), (16, 2)))):
        step = training_step(preset)
        columns[f"train {preset}"] = measure(SWITCHES, lambda step=step: step, training_step(preset, True), turns)
        unet = create_unet(preset).eval()
        for job in jobs:
            make_job = partial(sampling_job, unet, *job)
            columns[f"sample {preset}, batch {job[0]}"] = measure(SWITCHES, make_job, make_job(stock=True), turns)
    names = [*SWITCHES, "the allocator", "stock"]
    rows = [[name, *(f"{column[name]:.2f}" if name in column else "" for column in columns.values())] for name in names]
    table("Time without these rewrites, over the time with all", ["Without", *columns], rows)


if __name__ == "__main__":
    main()
