"""The commands that draw with a model: `sample` and `figure`."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import ddpm_hf

from ..config.data import DataConfig
from ..config.options import ModelOptions, option
from ..config.sampling import EvaluationConfig, SampleConfig
from ..errors import InputError, require_extra
from .arguments import Report

# Each figure, and how many pictures it needs.
FIGURES = {"forward": 1, "progressive": 0, "latents": 0, "interpolate": 2, "loss": 0, "rate-distortion": 0}


def sample(config: SampleConfig, model: str) -> Report:
    """Draw pictures from a model, or change one with it."""
    result = ddpm_hf.sample(model, config)
    lines = [f"Wrote {result.count:,} pictures to {result.output_dir}", f"Grid: {result.grid}"]
    return Report(asdict(result), lines, is_on_disk=True)


@dataclass(frozen=True, kw_only=True)
class FigureOptions(ModelOptions, DataConfig):
    output: str | Path | None = option(None, "the file to write (default: KIND.png)", group="figure")
    overwrite: bool = option(False, "replace that file; one that we did not write is set aside")
    image: list[Path] | None = option(None, "one picture for forward, two for interpolate")
    t: list[int] | None = option(None, "the timesteps where latents branch, or where interpolate mixes", within=(1,))
    num_images: int | None = option(None, "samples or branches (default: 4), or pictures to score (64)", within=(1,))
    num_inference_steps: int | None = option(None, "sampling steps (default: the whole chain)", within=(1,))
    seed: int = option(0, "fixes every random draw", within=(0,))


def figure(options: FigureOptions, kind: str, model: str, others: Sequence[str]) -> Report:
    """Draw one of the paper's figures."""
    images = options.image or []
    output = Path(options.output or f"{kind}.png")
    files = [output, output.with_suffix(".gif")] if kind == "progressive" else [output]
    if output.suffix.lower() not in (".png", ".jpg", ".webp"):
        raise InputError(f"--output must end in .png, .jpg or .webp; got {output}")
    if len(images) != FIGURES[kind]:
        raise InputError(f"{kind} takes {FIGURES[kind]} pictures with --image; got {len(images)}")
    if others and kind != "loss":
        raise InputError(f"{kind} takes one model; only loss compares several runs")
    from ..runs.pictures import GridFolder

    folder = GridFolder(output.parent)
    folder.protect(images)
    if any(folder.is_input(file.name) for file in files):
        raise InputError(f"{output} would replace the picture that it is made from; choose another --output")
    if not options.overwrite and (taken := [str(file) for file in files if folder.exists(file.name)]):
        raise InputError(f"{' and '.join(taken)} would be replaced; choose another --output or pass --overwrite")
    with tempfile.TemporaryDirectory() as drawn:
        if kind in ("loss", "rate-distortion"):
            picture = _plot(kind, [model, *others], options)
        else:
            picture = _draw(kind, model, options, gif=Path(drawn, files[-1].name))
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
    shared = {spec.name for spec in fields(EvaluationConfig)} & vars(options).keys()
    config = EvaluationConfig(metrics="bpd", **{name: getattr(options, name) for name in shared})
    return plots.rate_distortion(ddpm_hf.evaluate(models[0], config)["bpd"]["rate_distortion"])


def _draw(kind: str, model: str, options: FigureOptions, gif: Path) -> Any:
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
