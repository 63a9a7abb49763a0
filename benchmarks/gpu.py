"""Training and sampling on a CUDA device, beside stock diffusers at its best: python benchmarks/gpu.py

It needs no download. Speed does not depend on what the pictures show or the weights hold, so both are random.
"""

import argparse
import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import peers
import torch
from measuring import DEVICE, print_header, seconds, side_by_side, table
from PIL import Image
from training import BF16, Bench, step_times
from transformers import Dinov2Config, Dinov2Model

from ddpm_hf import DDPMPipeline, DDPMScheduler, DistillConfig, TrainConfig, create_unet, distill, train

PICTURES, BATCH, STEPS = 512, 128, 100
# Pictures, steps and our sampler. Stock takes as many steps of its own DDPM scheduler.
SAMPLING_JOBS = [(256, 50, "ddpm"), (16, 20, "fast"), (1, 20, "fast")]


def training_programs(bench):
    flags = {"train_batch_size": BATCH, "max_train_steps": STEPS}
    ours, stock = partial(bench.ours, "cifar10", **flags), partial(bench.stock, "cifar10", **flags)
    return {
        "ours, `--recipe paper`": partial(ours, recipe="paper"),
        "ours, `--recipe fast`": ours,
        "the example script's step": stock,
        "the same in bf16": partial(stock, **BF16),
        "the same compiled, channels-last, with fused Adam": partial(stock, tuned=True, compile=True, **BF16),
    }


def report_training(logs):
    rates = {name: 1 / statistics.median(step_times(log)) for name, log in logs.items()}
    ours = next(iter(rates.values()))
    rows = []
    for name, log in logs.items():
        warming_up = log[-1]["seconds"] - STEPS / rates[name]
        rows.append([name, f"{rates[name]:.1f}", f"{ours / rates[name]:.2f}x", f"{warming_up:.0f}"])
    table(f"The paper's network at batch {BATCH}", ["", "Steps/s", "The first row is", "Seconds of warm-up"], rows)


def random_pipeline():
    unet = create_unet("cifar10").eval()
    for parameter in unet.parameters():
        parameter.data.normal_(0, 0.02)
    pipe = DDPMPipeline(unet, DDPMScheduler()).to(DEVICE)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def report_sampling(pipe, compiled, first_calls):
    rivals = {"stock": peers.stock(pipe), "stock bf16": peers.stock_bf16(pipe, torch.contiguous_format)}
    rows = []
    for batch, steps, sampler in SAMPLING_JOBS:
        # Each other batch size would take another minute to compile.
        others = rivals | ({"stock bf16, compiled": compiled} if batch == SAMPLING_JOBS[0][0] else {})
        jobs = {name: partial(peer, batch, None, steps, "pt") for name, peer in others.items()}
        times = side_by_side({"ours": partial(pipe, batch, None, steps, "pt", sampler=sampler), **jobs}, rounds=2)
        cells = [f"{times[name]:.3g} ({times[name] / times['ours']:.2f}x)" for name in others]
        rows.append([batch, steps, f"{times['ours']:.3g}", *cells, *[""] * (3 - len(cells))])
    table("Sampling, in seconds", ["Pictures", "Steps", "Ours", *rivals, "stock bf16, compiled"], rows)
    print(f"\nThe first call, caches empty: {', '.join(f'{name} {time:.0f} s' for name, time in first_calls.items())}")
    print(f"Our 256 samples of 1,000 steps: {seconds(partial(pipe, 256, output_type='pt')):.1f} s")


def report_kinds(folder):
    """Time a step of each other kind of run. The autoencoder and DINOv2 have the usual shapes and random weights."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    autoencoder = diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2)
    autoencoder.save_pretrained(folder / "vae")
    Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6)).save_pretrained(folder / "dino")
    pictures = np.random.default_rng(0).integers(0, 256, (PICTURES, 32, 32, 3), np.uint8)
    kinds = {
        "pixels, augmented, with a guide": {"max_train_steps": 520},
        "latents of 128 pixels, with clusters": {
            "autoencoder": folder / "vae",
            "dinov2_model": str(folder / "dino"),
            "resolution": 128,
        },
        "an upscaler": {"condition_from": "downscale4"},
    }
    results = {}
    for number, (name, options) in enumerate(kinds.items()):
        options = {"output_dir": folder / f"run-{number}", "model": "small", "max_train_steps": STEPS} | options
        results[name] = train(TrainConfig(**options), pictures)
    results["distilling the first"] = distill(
        folder / "run-0", DistillConfig(output_dir=folder / "student", max_train_steps=STEPS)
    )
    rows = []
    for name, result in results.items():
        lines = map(json.loads, (result.output_dir / "log.jsonl").read_text().splitlines())
        rows.append([name, f"{1 / statistics.median(step_times([line for line in lines if 'seconds' in line])):.0f}"])
    table("Other kinds of run, with `small` at the default batch", ["", "Steps/s"], rows)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    if DEVICE.type != "cuda":
        raise SystemExit("this benchmark needs a CUDA device")
    diffusers.logging.set_verbosity_error()
    print_header()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ |= {"TRITON_CACHE_DIR": f"{name}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{name}/inductor"}
        (folder / "data").mkdir()
        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (PICTURES, 32, 32, 3), np.uint8)):
            Image.fromarray(pixels).save(folder / f"data/{number}.png")
        *eager, (last, compiling) = training_programs(
            Bench(argparse.Namespace(data=folder / "data", seed=0), folder)
        ).items()
        logs = {label: program()[1] for label, program in eager}

        os.environ["TRITON_CACHE_DIR"] = f"{name}/triton-for-sampling"
        pipe = random_pipeline()
        first_calls = {"ours": seconds(partial(pipe, 256, None, 4, "pt"))}
        compiled = peers.stock_bf16(pipe)
        compiled.unet.compile(mode="reduce-overhead")
        # The two peers compile side by side. Sampling's is done long before training's takes its first step.
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(compiling)
            first_calls["compiled stock"] = seconds(partial(compiled, 256, None, 4, "pt"))
            logs[last] = run.result()[1]
        report_training(logs)
        report_sampling(pipe, compiled, first_calls)
        report_kinds(folder)


if __name__ == "__main__":
    main()
