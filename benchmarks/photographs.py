"""Quality and copying after a run on photographs: python benchmarks/photographs.py FOLDER --output_dir RUN [FLAGS]

Other flags go to `ddpm-hf train`. A run that is already finished is only scored.
"""

import argparse
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from judging import Judge, read, save_grid
from measuring import colour_spread, print_header, run_python, seconds, table

from ddpm_hf import create_unet, load_pipeline
from ddpm_hf.config.options import SamplingOptions
from ddpm_hf.images import to_pixels
from ddpm_hf.pipeline.pipeline import default_scale
from ddpm_hf.pipeline.sample import Series

STOCK_FLAGS = ("--tuned", "--mixed_precision=bf16", "--learning_rate=3e-3", "--train_batch_size=4", "--snapshots=1")
COPY_RATIO = 0.6
FIRST_NUMBER = 1000  # past the samples that the run's own checks drew


def copy_of(files, folder):
    folder.mkdir()
    for file in files:
        shutil.copy(file, folder / f"{file.parent.name}-{file.name}")
    return folder


def share_of_copies(x, training):
    """Samples whose nearest training picture is under `COPY_RATIO` times as far as the next, at 32 pixels."""
    small = [F.adaptive_avg_pool2d(side, 32).flatten(1) for side in (x, training)]
    first, second = torch.cdist(*small).topk(2, largest=False).values.T
    return float((first < COPY_RATIO * second).float().mean())


def train_stock(training, minutes, folder):
    """Run the tuned stock loop on pixels, and return its last snapshot."""
    np.save(folder / "pixels.npy", to_pixels(training))
    create_unet("tiny", tuple(training.shape[2:]), training.shape[1]).save_config(folder)
    paths = ["--pixels", folder / "pixels.npy", "--config", folder, "--output_dir", folder / "stock"]
    run_python(Path(__file__).with_name("stock_loop.py"), *paths, *STOCK_FLAGS, "--max_train_minutes", minutes)
    return next((folder / "stock").glob("checkpoint-*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="a folder of JPEGs")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--pictures", type=int, default=2000, help="to train on")
    parser.add_argument("--real", type=int, default=1000, help="other pictures, to compare with")
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20, help="for each sample")
    parser.add_argument("--checkpoints", nargs="*", default=[], help="steps to score beside the export")
    parser.add_argument("--scales", type=float, nargs="*", help="of autoguidance (default: the model's own)")
    parser.add_argument("--stock_minutes", type=float, help="also train the tuned stock loop on pixels for so long")
    parser.add_argument("--grids", type=Path, help="a folder for the first samples of each row")
    args, flags = parser.parse_known_args()
    print_header()
    files = sorted(args.data.rglob("*.jpg"))
    random.Random(0).shuffle(files)
    models = [*(args.output_dir / f"checkpoint-{step}" for step in args.checkpoints), args.output_dir]
    with tempfile.TemporaryDirectory() as scratch:
        data = copy_of(files[: args.pictures], Path(scratch, "train"))
        command = ["-m", "ddpm_hf", "train", data, "--output_dir", args.output_dir, "--resume_from_checkpoint=latest"]
        print(f"The whole command took {seconds(lambda: run_python(*command, *flags)):.0f} s", flush=True)
        shape = load_pipeline(args.output_dir).picture_shape
        training = read(data, shape)
        real = read(copy_of(files[args.pictures :][-args.real :], Path(scratch, "real")), shape)
        if args.stock_minutes:
            models.append(train_stock(training, args.stock_minutes, Path(scratch)))
        judge = Judge(real)
        rows = [row for model in models for row in score(model, judge, training, args)]
    columns = ["Model", "Seconds", "Autoguidance", "Distance", "ResNet", "Recall", "Copies", "Relative colour spread"]
    table(f"{args.samples} samples", columns, rows)


def score(model, judge, training, args):
    """Yield a row for each scale."""
    pipe = load_pipeline(model)
    pipe.set_progress_bar_config(disable=True)
    history = pipe.info.history
    name, spent = (f"step {history.steps}", history.seconds) if history.steps else ("stock", 60 * args.stock_minutes)
    for scale in (args.scales if pipe.guide else None) or [default_scale(pipe)]:
        options = SamplingOptions(num_inference_steps=args.steps, autoguidance_scale=scale)
        x = Series(pipe, options).pictures(range(FIRST_NUMBER, FIRST_NUMBER + args.samples))
        distance, recall = judge.scores(x)
        copies, spread = share_of_copies(x, training), colour_spread(x) / colour_spread(judge.pictures)
        scores = [round(distance), f"{judge.resnet_distance(x):.1f}", f"{recall:.2f}", f"{copies:.1%}", f"{spread:.2f}"]
        yield [name, round(spent), scale, *scores]
        if args.grids:
            save_grid(x, args.grids / f"{name}-{scale:g}.png")


if __name__ == "__main__":
    main()
