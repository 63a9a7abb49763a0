"""Each command's time and peak memory, start-up included, on few large and many small pictures.

python benchmarks/commands.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import print_header, run_python, table
from PIL import Image

INPUTS = {"150 JPEGs of 4032x3024": (150, (4032, 3024), "jpg"), "50,000 PNGs of 32x32": (50_000, (32, 32), "png")}
LOAD = "import sys, diffusers; diffusers.DiffusionPipeline.from_pretrained(sys.argv[1])"


def write_pictures(folder, count, size, suffix):
    """Enlarged noise, which compresses about as a photograph does."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(count):
        noise = random.integers(256, size=(size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
        Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR).save(folder / f"{number}.{suffix}")
    return folder


def commands(data, folder):
    """In order, since each takes what the ones before it made."""
    model, student, cache = folder / "model", folder / "student", f"--cache_dir={folder / 'cache'}"
    train = ["train", data, cache, "--output_dir", model, "--resume_from_checkpoint=latest"]
    ours = {
        "`--help`": ["--help"],
        "`inspect`, with an empty cache": ["inspect", data, cache],
        "`inspect`, again": ["inspect", data, cache],
        "`train`, 10 steps": [*train, "--max_train_steps=10"],
        "`train`, resumed for 10 more": [*train, "--max_train_steps=20"],
        "`sample`, 64 pictures": ["sample", model, "--num_images=64", "--output_dir", folder / "samples"],
        "`evaluate`": ["evaluate", model, data, cache],
        "`distill`, 10 steps": ["distill", model, "--output_dir", student, "--max_train_steps=10"],
        "`sample`, 64 from the student": ["sample", student, "--num_images=64", "--output_dir", folder / "quick"],
        "`tune`, for 10 steps on 16 pictures": [
            "tune",
            model,
            "--step_counts=10",
            "--num_images=16",
            "--output_dir",
            folder / "tuned",
        ],
        "`figure loss`": ["figure", "loss", model, "--output", folder / "loss.png"],
        "`figure progressive`, 50 steps": [
            "figure",
            "progressive",
            model,
            "--num_inference_steps=50",
            "--output",
            folder / "chain.png",
        ],
    }
    stock = {"stock diffusers, only loading that student": ["-c", LOAD, student]}
    return {name: ["-m", "ddpm_hf", *words] for name, words in ours.items()} | stock


def main():
    print_header()
    rows = {}
    for count, size, suffix in INPUTS.values():
        with tempfile.TemporaryDirectory() as scratch:
            data = write_pictures(Path(scratch, "data"), count, size, suffix)
            for name, words in commands(data, Path(scratch)).items():
                began = time.perf_counter()
                megabytes = run_python(*words)
                rows.setdefault(name, [name]).append(f"{time.perf_counter() - began:.1f} s, {megabytes:,.0f} MB")
    table("Whole commands", ["Command", *INPUTS], rows.values())


if __name__ == "__main__":
    main()
