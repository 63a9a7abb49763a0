"""The alternative for training: a plain loop on stock diffusers, with the step of its example script.

The defaults are that script's (with --use_ema). It is given its pictures already decoded, which favours it.
"""

import argparse
import json
import time
from pathlib import Path

import datasets  # noqa: F401 (the script has it in memory too)
import diffusers
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import TorchDynamoPlugin
from diffusers.optimization import get_scheduler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pixels", required=True, help="a .npy of uint8 (N, H, W, C)")
parser.add_argument("--config", required=True, help="a folder with a UNet2DModel config")
parser.add_argument("--output_dir", type=Path, required=True)
parser.add_argument("--train_batch_size", type=int, default=16)
parser.add_argument("--max_train_steps", type=int, default=10**9)
parser.add_argument("--max_train_minutes", type=float, default=10**9)
parser.add_argument("--snapshots", type=int, default=0, help="evenly spaced in time")
parser.add_argument("--learning_rate", type=float, default=1e-4)
parser.add_argument("--mixed_precision", default="no")
parser.add_argument("--tuned", action="store_true", help="short warm-up, β1 0.9, channels-last, fused Adam")
parser.add_argument("--compile", action="store_true", help="as accelerate launch --dynamo_mode reduce-overhead")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
dynamo = TorchDynamoPlugin(backend="inductor", mode="reduce-overhead") if args.compile else None
accelerator = Accelerator(mixed_precision=args.mixed_precision, dynamo_plugin=dynamo)
pixels = torch.from_numpy(np.load(args.pixels)).permute(0, 3, 1, 2)
unet, scheduler = (
    diffusers.UNet2DModel.from_config(diffusers.UNet2DModel.load_config(args.config)),
    diffusers.DDPMScheduler(),
)
if args.tuned:
    unet.to(memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(
    unet.parameters(),
    args.learning_rate,
    (0.9 if args.tuned else 0.95, 0.999),
    weight_decay=1e-6,
    fused=args.tuned or None,
)
hundred_epochs = 100 * len(pixels) // args.train_batch_size
rates = get_scheduler(
    "cosine", optimizer, num_warmup_steps=20 if args.tuned else 500, num_training_steps=hundred_epochs
)
model, optimizer = accelerator.prepare(unet, optimizer)
ema = diffusers.EMAModel(unet.parameters(), use_ema_warmup=True, power=0.75, foreach=args.tuned)

args.output_dir.mkdir(parents=True)
step, spent, saved, budget = 0, 0.0, 0, 60 * args.max_train_minutes
with (args.output_dir / "log.jsonl").open("w") as log:
    while step < args.max_train_steps and spent < budget:
        began = time.perf_counter()
        clean = pixels[torch.randint(len(pixels), (args.train_batch_size,))].to(accelerator.device) / 127.5 - 1
        t, noise = torch.randint(1000, (len(clean),), device=clean.device), torch.randn_like(clean)
        loss = (model(scheduler.add_noise(clean, noise, t), t).sample.float() - noise).square().mean()
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
        ema.step(unet.parameters())
        value = loss.item()
        step, spent = step + 1, spent + time.perf_counter() - began
        print(json.dumps({"step": step, "loss": value, "seconds": spent}), file=log, flush=True)
        if args.snapshots and spent >= (saved + 1) * budget / args.snapshots:
            ema.store(unet.parameters())
            ema.copy_to(unet.parameters())
            diffusers.DDPMPipeline(unet, scheduler).save_pretrained(args.output_dir / f"checkpoint-{step}")
            ema.restore(unet.parameters())
            saved += 1
