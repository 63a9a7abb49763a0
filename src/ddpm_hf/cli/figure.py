"""Draw one of the paper's figures."""

import argparse
import shutil
import tempfile
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from ..config.data import DataConfig
from ..config.options import ModelOptions, option
from ..config.sampling import EvaluationConfig
from ..errors import InputError, require_extra
from .arguments import Report, add_config, add_model, read_config

# Each figure, and how many pictures it needs.
KINDS = {"forward": 1, "progressive": 0, "latents": 0, "interpolate": 2, "loss": 0, "rate-distortion": 0}


@dataclass(frozen=True, kw_only=True)
class FigureOptions(ModelOptions, DataConfig):
    output: str | Path | None = option(None, "the file to write (default: KIND.png)", group="figure")
    overwrite: bool = option(False, "replace that file; one that we did not write is set aside")
    image: list[Path] | None = option(None, "one picture for forward, two for interpolate")
    t: list[int] | None = option(None, "the timesteps where latents branch, or where interpolate mixes", within=(1,))
    num_images: int | None = option(None, "samples or branches (default: 4), or pictures to score (64)", within=(1,))
    num_inference_steps: int | None = option(None, "sampling steps (default: the whole chain)", within=(1,))
    seed: int = option(0, "fixes every random draw", within=(0,))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=KINDS, help="progressive also writes a GIF; rate-distortion needs data")
    add_model(parser, "; for loss, a run folder")
    parser.add_argument("others", nargs="*", metavar="RUN", help="for loss, more run folders to compare")
    add_config(parser, FigureOptions)


def run(args: argparse.Namespace) -> Report:
    options = read_config(args, FigureOptions)
    images = options.image or []
    output = Path(options.output or f"{args.kind}.png")
    files = [output, output.with_suffix(".gif")] if args.kind == "progressive" else [output]
    if output.suffix.lower() not in (".png", ".jpg", ".webp"):
        raise InputError(f"--output must end in .png, .jpg or .webp; got {output}")
    if len(images) != KINDS[args.kind]:
        raise InputError(f"{args.kind} takes {KINDS[args.kind]} pictures with --image; got {len(images)}")
    if args.others and args.kind != "loss":
        raise InputError(f"{args.kind} takes one model; only loss compares several runs")
    from ..runs.pictures import SheetFolder

    folder = SheetFolder(output.parent)
    folder.protect(images)
    if any(folder.is_input(file.name) for file in files):
        raise InputError(f"{output} would replace the picture that it is made from; choose another --output")
    if not options.overwrite and (taken := [str(file) for file in files if folder.exists(file.name)]):
        raise InputError(f"{' and '.join(taken)} would be replaced; choose another --output or pass --overwrite")
    with tempfile.TemporaryDirectory() as drawn:
        if args.kind in ("loss", "rate-distortion"):
            picture = _plot(args.kind, [args.model, *args.others], options)
        else:
            picture = _sheet(args.kind, args.model, options, gif=Path(drawn, files[-1].name))
        picture.save(Path(drawn, output.name))
        with folder:
            for file in files:
                folder.write(file.name, partial(shutil.copyfile, Path(drawn, file.name)))
    return Report({"files": files}, [f"Wrote {file}" for file in files])


def _plot(kind: str, models: list[str], options: FigureOptions) -> Any:
    require_extra("matplotlib", "plots")
    from ..runs import plots

    if kind == "loss":
        return plots.loss([Path(folder) for folder in models])
    from ..evaluation.scores import evaluate

    shared = {spec.name for spec in fields(EvaluationConfig)} & vars(options).keys()
    config = EvaluationConfig(metrics="bpd", **{name: getattr(options, name) for name in shared})
    return plots.rate_distortion(evaluate(models[0], config)["bpd"]["rate_distortion"])


def _sheet(kind: str, model: str, options: FigureOptions, gif: Path) -> Any:
    import torch

    from ..pipeline.loading import open_model

    pipeline = open_model(model, options, options.cache_dir)
    generator = torch.Generator().manual_seed(options.seed)
    count, steps, images = options.num_images or 4, options.num_inference_steps, options.image or []
    if kind == "forward":
        return pipeline.forward_process(images, generator=generator)
    if kind == "progressive":
        return pipeline.progressive(count, generator, steps, gif=gif)
    if kind == "latents":
        return pipeline.shared_latents(options.t, count, generator, steps)
    t = options.t[0] if options.t else None
    return pipeline.interpolate(images[0], images[1], t, generator=generator, num_inference_steps=steps)
