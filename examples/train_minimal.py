"""Algorithm 1 of the paper as a plain Accelerate loop: `accelerate launch examples/train_minimal.py uoft-cs/cifar10`.

Three lines are from ddpm_hf, and the rest is stock. For checkpoints, previews and a card, see `train.py`.
"""

import argparse
import math
from pathlib import Path

import datasets
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMPipeline, DDPMScheduler, EMAModel
from diffusers.optimization import get_scheduler
from PIL import ImageOps
from tqdm.auto import tqdm

import ddpm_hf


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_name", help="a Hub id, or a folder that `datasets` can load")
    parser.add_argument("--output_dir", type=Path, default="ddpm-minimal", help="a new folder for the model")
    parser.add_argument("--model", default="tiny", choices=("tiny", "small", "cifar10", "lsun256"))
    parser.add_argument("--resolution", type=int, default=32)
    parser.add_argument("--train_batch_size", type=int, default=16)
    parser.add_argument("--max_train_steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if any(args.output_dir.glob("*")):
        parser.error(f"{args.output_dir} is not empty; choose another --output_dir")
    return args


def make_loader(args):
    """Return batches of (B, 3, H, W) in [-1, 1]."""
    dataset = datasets.load_dataset(args.dataset_name, split="train")
    column = next(name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image))

    def collate(rows):
        pictures = [ImageOps.fit(row[column].convert("RGB"), (args.resolution, args.resolution)) for row in rows]
        return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1

    return torch.utils.data.DataLoader(dataset, args.train_batch_size, shuffle=True, collate_fn=collate)


def main():
    args = parse_args()
    accelerator = Accelerator(step_scheduler_with_optimizer=False)
    set_seed(args.seed)
    loader = make_loader(args)
    unet = ddpm_hf.create_unet(args.model, args.resolution)  # or any diffusers.UNet2DModel
    scheduler = DDPMScheduler(prediction_type="v_prediction")

    model = ddpm_hf.optimize_unet(unet)  # 1: the same parameters, on a faster forward pass
    optimizer = ddpm_hf.create_optimizer(unet)  # 2: Muon and Adam
    rates = get_scheduler("linear", optimizer, num_warmup_steps=20, num_training_steps=args.max_train_steps)
    model, optimizer, loader, rates = accelerator.prepare(model, optimizer, loader, rates)
    ema = EMAModel(unet.parameters(), foreach=True)
    set_seed(args.seed, device_specific=True)  # each process draws its own noise

    batches = (images for epoch in range(math.ceil(args.max_train_steps / len(loader))) for images in loader)
    progress = tqdm(range(args.max_train_steps), disable=not accelerator.is_main_process)
    for _, images in zip(progress, batches):
        loss = ddpm_hf.training_loss(model, scheduler, images)  # 3: draws t and the noise, and measures the error
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
        ema.step(unet.parameters())
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)

    if accelerator.is_main_process:
        ema.copy_to(unet.parameters())
        DDPMPipeline(unet, scheduler).save_pretrained(args.output_dir)
    accelerator.end_training()


if __name__ == "__main__":
    main()
