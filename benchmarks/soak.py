"""Kill one run at random moments, and check that it ends at an unbroken run's bits: python benchmarks/soak.py"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from itertools import takewhile
from pathlib import Path

from ddpm_hf.cli.demo import PICTURES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=50)
args = parser.parse_args()
steps, chance = 8 * args.kills, random.Random(0)


def command(folder, *more):
    flags = "--model tiny --resolution 8 --dropout 0.1 --train_batch_size 8 --resume_from_checkpoint latest"
    return [
        sys.executable,
        "-m",
        "ddpm_hf",
        "train",
        PICTURES,
        *flags.split(),
        f"--max_train_steps={steps}",
        f"--output_dir={folder}",
        *more,
    ]


def final_bytes(folder):
    return [path.read_bytes() for path in sorted((folder / f"checkpoint-{steps}").rglob("*.safetensors"))]


with tempfile.TemporaryDirectory() as temporary:
    whole, broken = Path(temporary, "whole"), Path(temporary, "broken")
    subprocess.run(command(whole), check=True, capture_output=True)
    always_writing, mid_write = command(broken, "--checkpointing_steps=1", "--checkpoints_total_limit=1"), 0
    for _ in range(args.kills):
        with subprocess.Popen(always_writing, stderr=subprocess.PIPE, text=True) as process:
            # The last line before the run first changes its folder.
            said = list(takewhile(lambda line: not line.startswith("Recipe:"), process.stderr))
            time.sleep(chance.uniform(0, 0.5))
            process.kill()
        if process.returncode != -9:
            raise SystemExit(f"the run ended by itself with {process.returncode}: {''.join(said)}")
        mid_write += any(broken.glob(".ddpm-hf-partial-*"))
    reached = sorted(path.name for path in broken.glob("checkpoint-*"))
    subprocess.run(command(broken), check=True, capture_output=True)
    same = final_bytes(broken) == final_bytes(whole) != []
    print(f"{args.kills} kills, {mid_write} during a write, up to {reached}; identical at step {steps}: {same}")
    sys.exit(not same)
