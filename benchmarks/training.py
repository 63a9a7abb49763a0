"""Training beside a stock diffusers loop, both under `accelerate launch`: python benchmarks/training.py DATA"""

import argparse
import json
import statistics
import tempfile
import time
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from measuring import ALONE, DEVICE, colour_spread, print_header, run_python, table

from ddpm_hf import DataConfig, create_unet, load_pipeline
from ddpm_hf.config.options import SamplingOptions
from ddpm_hf.data.cache import choose_size, prepare
from ddpm_hf.data.sources import open_source
from ddpm_hf.evaluation.features import dinov2
from ddpm_hf.evaluation.quality import real_features
from ddpm_hf.evaluation.statistics import frechet_distance
from ddpm_hf.images import grid, to_pil
from ddpm_hf.pipeline.sample import Series
from ddpm_hf.runs import plots
from ddpm_hf.runtime.devices import compute_dtype

HERE = Path(__file__).parent
LAUNCH = ("-m", "accelerate.commands.launch", "--num_processes", 1)
BF16 = {"mixed_precision": "bf16"}


class Bench:
    def __init__(self, args, folder):
        self.args, self.folder = args, folder
        config = DataConfig(dataset_name=args.data)
        source = open_source(config)
        self.pictures = prepare(source, config, choose_size(source, config), None)
        self.real = prepare(source.head(1000), config, self.pictures.size, self.pictures.channels)
        np.save(folder / "pixels.npy", self.pictures.pixels(np.arange(len(self.pictures))))

    @cached_property
    def network(self):
        return dinov2("facebook/dinov2-small", DEVICE, compute_dtype("auto", DEVICE))

    def launch(self, script, **flags):
        """The run's folder, its log and its peak memory."""
        output = Path(tempfile.mkdtemp(dir=self.folder), "run")
        words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
        peak = run_python(*LAUNCH, script, f"--output_dir={output}", f"--seed={self.args.seed}", *words)
        lines = map(json.loads, (output / "log.jsonl").read_text().splitlines())
        return output, [line for line in lines if "seconds" in line], peak

    def ours(self, model, **flags):
        return self.launch(HERE.parent / "examples/train.py", dataset_name=self.args.data, model=model, **flags)

    def stock(self, model, **flags):
        create_unet(model, self.pictures.size, self.pictures.channels).save_config(self.folder / model)
        return self.launch(
            HERE / "stock_loop.py", pixels=self.folder / "pixels.npy", config=self.folder / model, **flags
        )

    def curve(self, run, count):
        """(seconds, distance, colour spread, samples) of up to `count` snapshots: early ones, and the last."""
        folder, log, _ = run
        steps = sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))
        picked = (
            sorted({steps[round(len(steps) ** (i / (count - 1))) - 1] for i in range(count)})
            if count > 1
            else steps[-1:]
        )
        real, points = real_features(self.network, self.real, None, ALONE), []
        for step in picked:
            pipe = load_pipeline(folder / f"checkpoint-{step}")
            pipe.set_progress_bar_config(disable=True)
            # One sampler for all, and one that stock diffusers has.
            x = Series(pipe, SamplingOptions(sampler="ddim", num_inference_steps=20)).pictures(range(self.args.samples))
            spent = float(np.interp(step, [line["step"] for line in log], [line["seconds"] for line in log]))
            points.append((spent, frechet_distance(self.network(x), real), colour_spread(x), x[:16]))
        return points


def step_times(log):
    return [(b["seconds"] - a["seconds"]) / (b["step"] - a["step"]) for a, b in pairwise(log[1:])]


def speed(bench):
    batch, steps = 16, 7
    flags = {"train_batch_size": batch, "max_train_steps": steps}
    # Any real run has checkpoints.
    extra = {"logging_steps": 1, "checkpointing_steps": steps - 1, "eval_batch_size": 4, "ddpm_num_inference_steps": 1}
    launches = {
        "ours": lambda: bench.ours("cifar10", recipe="paper", **flags, **extra),
        "example script in bf16": lambda: bench.stock("cifar10", **flags, **BF16),
        "example script": lambda: bench.stock("cifar10", **flags),
    }
    launched = time.time()
    # They take turns and the best round counts, so that a noisy minute hits all alike.
    rounds = [{name: launch() for name, launch in launches.items()} for _ in range(bench.args.rounds)]
    folder, log, _ = rounds[0]["ours"]
    first_step = (folder / "ddpm_hf_run.json").stat().st_mtime - launched + log[0]["seconds"]
    rates = {name: batch / min(statistics.median(step_times(runs[name][1])) for runs in rounds) for name in launches}
    rows = [
        [name, rate, rate / batch, f"{rates['ours'] / rate:.2f}x", round(max(runs[name][2] for runs in rounds))]
        for name, rate in rates.items()
    ]
    table(
        f"The paper's network at batch {batch}; our first step ends {first_step:.0f} s after launch",
        ["", "Images/s", "Steps/s", "Ours is", "Peak host MB"],
        rows,
    )


def quality(bench):
    args, minutes = bench.args, bench.args.minutes
    tuned = {"tuned": True, **BF16}
    rate = args.rates[0]
    if len(args.rates) > 1:
        short = {
            r: bench.curve(
                bench.stock(args.model, learning_rate=r, max_train_minutes=minutes / 6, snapshots=1, **tuned), 1
            )[0][1]
            for r in args.rates
        }
        table("The stock loop's rate, swept at a sixth of the time", ["Rate", "Distance"], list(short.items()))
        rate = min(short, key=short.get)
    curves = {
        "tuned stock loop": bench.curve(
            bench.stock(args.model, learning_rate=rate, max_train_minutes=minutes, snapshots=6, **tuned),
            max(1, args.points - 1),
        )
    }
    if not args.skip_default:
        curves["example script's recipe"] = bench.curve(
            bench.stock(args.model, max_train_minutes=minutes, snapshots=1), 1
        )
    ours = bench.ours(
        args.model, train_batch_size=16, max_train_minutes=minutes * args.share, checkpointing_steps=args.every
    )
    curves["fast"] = bench.curve(ours, args.points)

    rows = [
        [name, round(spent), round(distance), f"{colour:.3f}"]
        for name, points in curves.items()
        for spent, distance, colour, _ in points
    ]
    data_colour = colour_spread(bench.real.batch(np.arange(len(bench.real))))
    table(
        f"{args.model}, seed {args.seed}, {args.samples} samples; the data's colour spread is {data_colour:.3f}",
        ["Recipe", "Seconds", "Distance", "Colour"],
        rows,
    )
    for name, points in list(curves.items())[:-1]:
        reached = next((spent for spent, distance, *_ in curves["fast"] if distance <= min(p[1] for p in points)), None)
        print(
            f"fast matches the {name}: "
            + (f"by {reached:.0f} s, at least {points[-1][0] / reached:.1f}x sooner" if reached else "not yet")
        )
    if args.plot:
        draw(curves, args.plot)


def draw(curves, path):
    figure, (axes, beside) = plots.new_figure(2)
    for name, points in curves.items():
        axes.plot([point[0] for point in points], [point[1] for point in points], "o-", label=name)
    axes.set(xlabel="Seconds of training", ylabel="DINOv2 distance")
    axes.legend(fontsize=8)
    sheet = grid(to_pil(torch.cat([points[-1][3] for points in curves.values()])), 8)
    beside.imshow(sheet.convert("RGB"), interpolation="nearest")
    beside.set_axis_off()
    beside.set_title("Two rows for each, in the legend's order", fontsize=9)
    plots.render(figure).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset or a folder of pictures")
    parser.add_argument("--only", choices=("speed", "quality"))
    parser.add_argument("--rounds", type=int, default=3, help="for speed")
    parser.add_argument("--model", default="tiny", help="for quality")
    parser.add_argument("--minutes", type=float, default=3.0, help="for each recipe")
    parser.add_argument("--share", type=float, default=1.0, help="of those minutes that our recipe gets")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 6e-3], help="for the stock loop")
    parser.add_argument("--skip_default", action="store_true", help="leave out the example script's recipe")
    parser.add_argument("--every", type=int, default=150, help="steps between our snapshots")
    parser.add_argument("--points", type=int, default=4, help="snapshots to score")
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", help="a PNG of quality against time")
    args = parser.parse_args()
    print_header()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        for part in (speed, quality):
            if args.only in (None, part.__name__):
                part(bench)


if __name__ == "__main__":
    main()
