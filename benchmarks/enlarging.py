"""An upscaler beside bicubic on whole unseen photographs: python benchmarks/enlarging.py MODEL FOLDER

Each photograph is shrunk by the model's factor, saved as a JPEG if that is asked for, and enlarged again.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import torch
from measuring import print_header, seconds, table
from PIL import Image

from ddpm_hf import load_pipeline
from ddpm_hf.evaluation.statistics import psnr, ssim
from ddpm_hf.images import from_pixels
from ddpm_hf.images.decoding import upright_size
from ddpm_hf.images.reading import read_pixels


def shrunk(truth, factor, quality):
    small = truth.resize((truth.width // factor, truth.height // factor), Image.Resampling.BICUBIC)
    if quality is None:
        return small
    small.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def scores(results, truths):
    pairs = [[from_pixels(torch.tensor(np.asarray(side))[None]) for side in pair] for pair in zip(results, truths)]
    return [float(torch.cat([measure(*pair) for pair in pairs]).mean()) for measure in (psnr, ssim)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="photographs that the model has not seen")
    parser.add_argument("--steps", type=int, nargs="*", default=[1, 4])
    parser.add_argument("--quality", type=int, help="of the JPEG that each small picture is saved as")
    parser.add_argument("--strip", help="a picture of the first three: input, bicubic, ours at the last steps, truth")
    parser.add_argument("--megapixels", type=float, help="also time a result of this size")
    args = parser.parse_args()
    print_header()
    pipe = load_pipeline(args.model)
    factor = pipe.pairing.factor
    # Read as the pipeline reads them, so that a colour profile is applied to both sides.
    truths = [Image.fromarray(read_pixels(path, upright_size(path), 3)) for path in sorted(args.folder.iterdir())]
    truths = [truth.crop((0, 0, *(side // factor * factor for side in truth.size))) for truth in truths]
    small = [shrunk(truth, factor, args.quality) for truth in truths]
    results = {"bicubic": [each.resize(truth.size, Image.Resampling.BICUBIC) for each, truth in zip(small, truths)]}
    for steps in args.steps:
        results[f"steps: {steps}"] = pipe(1, torch.Generator().manual_seed(0), steps, condition_image=small).images
    rows = [[name, *scores(pictures, truths)] for name, pictures in results.items()]
    table(f"{len(truths)} photographs at {factor}x", ["", "PSNR", "SSIM"], rows)

    if args.strip:
        blocky = [each.resize(truth.size, Image.Resampling.NEAREST) for each, truth in zip(small, truths)]
        columns = [blocky, results["bicubic"], [*results.values()][-1], truths]
        middles = [
            [np.asarray(each)[each.height // 2 - 96 :][:192, each.width // 2 - 96 :][:, :192] for each in column[:3]]
            for column in columns
        ]
        Image.fromarray(np.hstack([np.vstack(column) for column in middles])).save(args.strip)
    if args.megapixels:
        side = round((args.megapixels * 1e6 / 12) ** 0.5 / factor)
        large = small[0].resize((4 * side, 3 * side))
        print(f"\n{args.megapixels:g} megapixels: {seconds(lambda: pipe(condition_image=large)):.0f} s")


if __name__ == "__main__":
    main()
