"""What the copy detector finds, and what it costs: python benchmarks/copies.py TRAINING UNSEEN [--pictures 100000]

Both are folders or datasets of photographs. The timing repeats the training pictures, each time rolled by a pixel.
"""

import argparse
import time

import numpy as np
import torch
from judging import read
from measuring import print_header, table

from ddpm_hf.evaluation.copies import CopyDetector
from ddpm_hf.models import augmentation

COUNT = 200
# Columns of the augmentation's parameters.
CHANGES = {"mirrored": [0], "flipped": [1], "zoomed": [2], "turned": [3, 4], "shifted": [5, 6], "tinted": [7, 8, 9]}


def changed(x, columns):
    parameters = augmentation.draw_parameters(len(x), 1.0, torch.Generator().manual_seed(0))
    parameters[:, [column not in columns for column in range(augmentation.PARAMETERS)]] = 0
    return augmentation.augment(x, parameters).clamp(-1, 1)


def time_a_check(training, samples, count):
    """Seconds for the pass over the data, for a run's first check, and for each later one."""

    def repeated(indices):
        return training[indices % len(training)].roll(int(indices[0]) // len(training), 3)

    times = [time.perf_counter()]
    detector = CopyDetector([repeated], np.arange(count))
    for _ in range(2):
        times.append(time.perf_counter())
        detector.judge(detector.ratios(samples))
    return [f"{seconds:.1f}" for seconds in np.diff([*times, time.perf_counter()])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training")
    parser.add_argument("unseen")
    parser.add_argument("--pictures", type=int, default=100_000)
    args = parser.parse_args()
    print_header()
    training = read(args.training, (3, 32, 32))
    detector = CopyDetector([lambda indices: training[indices]], np.arange(len(training)))
    cases = {name: changed(training[:COUNT], columns) for name, columns in CHANGES.items()}
    cases["unseen"] = read(args.unseen, (3, 32, 32))
    shares = [f"{detector.judge(detector.ratios(x)).share:.1%}" for x in cases.values()]
    table(f"Called copies, among {len(training):,} pictures", list(cases), [shares])
    rows = []
    for side in (32, 256):
        pictures, samples = read(args.training, (3, side, side)), read(args.unseen, (3, side, side), 64)
        rows.append([side, *time_a_check(pictures, samples, args.pictures)])
    table(f"Seconds for 64 samples and {args.pictures:,} pictures", ["Side", "Reading", "First check", "Later"], rows)


if __name__ == "__main__":
    main()
