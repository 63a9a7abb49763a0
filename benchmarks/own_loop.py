"""The loop of diffusers' training tutorial, with and without our three lines: python benchmarks/own_loop.py DATA

Every run has the tutorial's batch of 16, clipping, 500 steps of warm-up and a cosine schedule, and no moving average.
Runs have a length in steps. A step of each loop is then timed side by side, which gives their lengths in seconds.
"""

import argparse
from functools import partial
from itertools import islice

import diffusers
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers.optimization import get_cosine_schedule_with_warmup
from measuring import ALONE, DEVICE, print_header, side_by_side, table

import ddpm_hf
from ddpm_hf.config.options import SamplingOptions
from ddpm_hf.data.cache import choose_size, prepare
from ddpm_hf.data.sources import open_source
from ddpm_hf.evaluation.features import dinov2
from ddpm_hf.evaluation.quality import real_features
from ddpm_hf.evaluation.statistics import frechet_distance
from ddpm_hf.images import grid, to_pil
from ddpm_hf.pipeline.sample import Series
from ddpm_hf.runtime.devices import compute_dtype

BATCH, WARM_UP, TIMED_STEPS = 16, 500, 20


def tutorial(pictures, args, adam_rate, steps):
    """Yield the pipeline after each step. Without `adam_rate`, the loop has our three lines."""
    torch.manual_seed(args.seed)
    accelerator = Accelerator(mixed_precision=args.mixed_precision)
    unet = ddpm_hf.create_unet("tiny", pictures.size, pictures.channels)
    scheduler = diffusers.DDPMScheduler(prediction_type=args.prediction_type)
    model = unet if adam_rate else ddpm_hf.optimize_unet(unet)
    optimizer = torch.optim.AdamW(unet.parameters(), adam_rate) if adam_rate else ddpm_hf.create_optimizer(unet)
    rates = get_cosine_schedule_with_warmup(optimizer, WARM_UP, steps)
    model, optimizer, rates = accelerator.prepare(model, optimizer, rates)
    pipeline = ddpm_hf.DDPMPipeline(unet, scheduler)
    for _ in range(steps):
        images = pictures.batch(torch.randint(len(pictures), (BATCH,)).numpy()).to(accelerator.device)
        loss = stock_loss(model, scheduler, images) if adam_rate else ddpm_hf.training_loss(model, scheduler, images)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
        yield pipeline


def stock_loss(model, scheduler, images):
    noise, t = torch.randn_like(images), torch.randint(1000, (len(images),), device=images.device)
    target = noise if scheduler.config.prediction_type == "epsilon" else scheduler.get_velocity(images, noise, t)
    return F.mse_loss(model(scheduler.add_noise(images, noise, t), t).sample, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset or a folder of pictures")
    runs = ["ours:600", "3e-3:1200", "1e-3:1200", "1e-4:6000"]
    parser.add_argument("--runs", nargs="*", default=runs, help="each as Adam's rate or `ours`, a colon, and steps")
    parser.add_argument("--prediction_type", default="epsilon", choices=("epsilon", "v_prediction"))
    parser.add_argument("--mixed_precision", default="no")
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--grid", help="a PNG with a row of samples for each run")
    args = parser.parse_args()
    print_header()
    config = ddpm_hf.DataConfig(dataset_name=args.data)
    source = open_source(config)
    pictures = prepare(source, config, choose_size(source, config), None)
    network = dinov2("facebook/dinov2-small", DEVICE, compute_dtype("auto", DEVICE), side=112)
    real = real_features(network, prepare(source.head(1000), config, pictures.size, pictures.channels), None, ALONE)

    results, shown = [], []
    for name, steps in (run.split(":") for run in args.runs):
        *_, pipeline = tutorial(pictures, args, None if name == "ours" else float(name), int(steps))
        pipeline.set_progress_bar_config(disable=True)
        x = Series(pipeline, SamplingOptions(sampler="ddpm", num_inference_steps=25)).pictures(range(args.samples))
        results.append((name, int(steps), round(frechet_distance(network(x), real))))
        shown += to_pil(x[:16])
        print(*results[-1], flush=True)
    if args.grid:
        grid(shown, 16).save(args.grid)

    loops = {name: tutorial(pictures, args, rate, 10**6) for name, rate in [("stock", 1e-4), ("ours", 0)]}
    times = side_by_side(
        {name: partial(lambda loop: list(islice(loop, TIMED_STEPS)), loop) for name, loop in loops.items()}
    )
    pace = {name: time / TIMED_STEPS for name, time in times.items()}
    rows = [[name, steps, steps * pace.get(name, pace["stock"]), distance] for name, steps, distance in results]
    title = f"A step takes {pace['stock']:.4f} s with Adam, and {pace['ours']:.4f} s with our three lines"
    table(title, ["Adam's rate", "Steps", "Seconds", "Distance"], rows)


if __name__ == "__main__":
    main()
