"""Draw one of the paper's figures."""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from ..data.config import DataConfig
from ..errors import InputError, require_extra
from .arguments import Report, add_config, add_model, at_least, path, read_config

# Each figure, and how many pictures it needs.
KINDS = {"forward": 1, "progressive": 0, "latents": 0, "interpolate": 2, "loss": 0, "rate-distortion": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", choices=KINDS, help="progressive also writes a GIF; rate-distortion needs data")
    add_model(parser, "; for loss, a run folder")
    add("--output", type=path, help="default: KIND.png")
    add("--overwrite", action="store_true", help="replace that file; one that we did not write is set aside")
    add("--image", type=path, nargs="+", default=[], help="one picture for forward, two for interpolate")
    add("--t", type=at_least(1), nargs="+", help="where latents branch, or where interpolate mixes")
    add("--num_images", type=at_least(1), help="samples or branches (default: 4), or pictures to score (64)")
    add("--num_inference_steps", type=at_least(1), help="default: the whole chain")
    add("--seed", type=at_least(0), default=0, help="default: %(default)s")
    add_config(parser, DataConfig)


def run(args: argparse.Namespace) -> Report:
    output = args.output or Path(f"{args.kind}.png")
    files = [output, output.with_suffix(".gif")] if args.kind == "progressive" else [output]
    if output.suffix.lower() not in (".png", ".jpg", ".webp"):
        raise InputError(f"--output must end in .png, .jpg or .webp; got {output}")
    if len(args.image) != KINDS[args.kind]:
        raise InputError(f"{args.kind} takes {KINDS[args.kind]} pictures with --image; got {len(args.image)}")
    from ..runs.pictures import SheetFolder

    folder = SheetFolder(output.parent)
    folder.protect(args.image)
    if any(folder.is_input(file.name) for file in files):
        raise InputError(f"{output} would replace the picture that it is made from; choose another --output")
    if not args.overwrite and (taken := [str(file) for file in files if folder.exists(file.name)]):
        raise InputError(f"{' and '.join(taken)} would be replaced; choose another --output or pass --overwrite")
    with tempfile.TemporaryDirectory() as drawn:
        is_plot = args.kind in ("loss", "rate-distortion")
        picture = _plot(args) if is_plot else _sheet(args, Path(drawn, files[-1].name))
        picture.save(Path(drawn, output.name))
        with folder:
            for file in files:
                folder.write(file.name, partial(shutil.copyfile, Path(drawn, file.name)))
    return Report({"files": list(map(str, files))}, [f"Wrote {file}" for file in files])


def _plot(args: argparse.Namespace) -> Any:
    require_extra("matplotlib", "plots")
    from .. import plots

    if args.kind == "loss":
        return plots.loss(Path(args.model))
    from ..evaluation.config import EvaluationConfig
    from ..evaluation.scores import evaluate

    config = EvaluationConfig(
        **vars(read_config(args, DataConfig)),
        num_images=args.num_images,
        seed=args.seed,
        allow_pickle=args.allow_pickle,
    )
    return plots.rate_distortion(evaluate(args.model, config)["bpd"]["rate_distortion"])


def _sheet(args: argparse.Namespace, gif: Path) -> Any:
    import torch

    from ..loading import load_pipeline

    pipeline = load_pipeline(args.model, allow_pickle=args.allow_pickle)
    generator = torch.Generator().manual_seed(args.seed)
    count, steps = args.num_images or 4, args.num_inference_steps
    if args.kind == "forward":
        return pipeline.forward_process(args.image, generator=generator)
    if args.kind == "progressive":
        return pipeline.progressive(count, generator, steps, gif=gif)
    if args.kind == "latents":
        return pipeline.shared_latents(args.t, count, generator, steps)
    first, second = args.image
    return pipeline.interpolate(first, second, args.t and args.t[0], generator=generator, num_inference_steps=steps)
