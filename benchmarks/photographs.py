"""Quality and copying after a run on photographs: python benchmarks/photographs.py FOLDER --output_dir RUN [FLAGS]

Other flags go to `ddpm-hf train`. A run that is already finished is only scored.
"""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from judging import Judge, read, save_grid
from measuring import colour_spread, print_header, run_python, table

from ddpm_hf import load_pipeline
from ddpm_hf.config.options import SamplingOptions
from ddpm_hf.pipeline.pipeline import default_scale
from ddpm_hf.pipeline.sample import Series

REAL_PICTURES = 600
FIRST_NUMBER = 1000  # past the samples that the run's own checks drew


def copy_of(files, folder):
    folder.mkdir()
    for file in files:
        shutil.copy(file, folder / f"{file.parent.name}-{file.name}")
    return folder


def share_of_copies(x, training):
    """Samples whose nearest training picture is under half as far as the next, at 32 pixels."""
    small = [F.adaptive_avg_pool2d(side, 32).flatten(1) for side in (x, training)]
    first, second = torch.cdist(*small).topk(2, largest=False).values.T
    return float((first < second / 2).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="a folder of JPEGs")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument(
        "--pictures", type=int, help=f"train on so many, which leaves the {REAL_PICTURES} real ones unseen"
    )
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--steps", type=int, default=20, help="for each sample")
    parser.add_argument("--checkpoints", nargs="*", default=[], help="steps to score beside the export")
    parser.add_argument("--scales", type=float, nargs="*", help="of autoguidance (default: the model's own)")
    parser.add_argument("--grids", type=Path, help="a folder for the first samples of each row")
    args, flags = parser.parse_known_args()
    print_header()
    files = sorted(args.data.rglob("*.jpg"))
    random.Random(0).shuffle(files)
    with tempfile.TemporaryDirectory() as scratch:
        data = copy_of(files[: args.pictures], Path(scratch, "train")) if args.pictures else args.data
        run_python(
            "-m", "ddpm_hf", "train", data, "--output_dir", args.output_dir, "--resume_from_checkpoint=latest", *flags
        )
        shape = load_pipeline(args.output_dir).picture_shape
        real = read(copy_of(files[-REAL_PICTURES:], Path(scratch, "real")), shape)
        training = read(data, shape)
    judge, rows = Judge(real), []
    for model in [*(args.output_dir / f"checkpoint-{step}" for step in args.checkpoints), args.output_dir]:
        pipe = load_pipeline(model)
        pipe.set_progress_bar_config(disable=True)
        numbers = range(FIRST_NUMBER, FIRST_NUMBER + args.samples)
        facts = json.loads((model / "unet/config.json").read_text())["_ddpm_hf"]["training"]
        for scale in (args.scales if pipe.guide else None) or [default_scale(pipe)]:
            options = SamplingOptions(num_inference_steps=args.steps, autoguidance_scale=scale)
            x = Series(pipe, options).pictures(numbers)
            distance, recall = judge.scores(x)
            copies, spread = share_of_copies(x, training), colour_spread(x) / colour_spread(real)
            scores = [round(distance), f"{recall:.2f}", f"{copies:.1%}", f"{spread:.2f}"]
            rows.append([facts["steps"], round(facts["seconds"]), scale, *scores])
            if args.grids:
                save_grid(x, args.grids / f"{facts['steps']}-{scale:g}.png")
    columns = ["Steps", "Seconds", "Autoguidance", "Distance", "Recall", "Copies", "Colour spread over the data's"]
    table(f"{args.samples} samples", columns, rows)


if __name__ == "__main__":
    main()
