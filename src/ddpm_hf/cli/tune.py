"""Save a copy of a model with its fast sampler fitted."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from ..config.options import ModelOptions, option
from ..errors import InputError
from .arguments import Report, add_config, add_model, read_config


@dataclass(frozen=True, kw_only=True)
class TuneOptions(ModelOptions):
    output_dir: str | Path | None = option(None, "a new folder for the copy (required)", group="tuning")
    overwrite_output_dir: bool = option(False, "replace the model that is there")
    step_counts: list[int] | None = option(None, "step counts to fit for (default: 4 5 6 8 10 12 15 20)", within=(1,))
    num_images: int | None = option(None, "trajectories: half to fit, half to check (default: 64)", within=(4,))
    condition_image: str | Path | None = option(None, "for a paired model: a folder of typical conditions")
    seed: int = option(0, "fixes their noise", within=(0,))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_config(parser, TuneOptions)


def run(args: argparse.Namespace) -> Report:
    options = read_config(args, TuneOptions)
    if options.output_dir is None:
        raise InputError("name a folder for the tuned copy with --output_dir")
    from ..data.pairs import condition_files
    from ..hub.export import Origin, export_copy
    from ..pipeline.loading import load_resolved, resolve_model
    from ..runs.model_folder import ModelFolder
    from ..runs.names import model_files
    from ..runtime.processes import start_processes
    from ..samplers.tuning import USUAL_PICTURES

    with ModelFolder(options.output_dir) as folder:
        location = resolve_model(args.model)
        pipeline = load_resolved(location, None, start_processes(options).device, options.allow_pickle)
        files = model_files(pipeline.is_latent, pipeline.guide is not None)
        is_same_model = folder.check_takes_copy_of(Path(location), files, options.overwrite_output_dir)
        origin = Origin.of(location)
        paths = list(condition_files(options.condition_image).values()) if options.condition_image else []
        conditions = paths[: options.num_images or USUAL_PICTURES] or None
        fits = pipeline.tune(options.step_counts, options.num_images, options.seed, condition_image=conditions)
        export_copy(pipeline, origin, folder, is_same_model)
    errors = {count: {"before": fit.error_before, "after": fit.error} for count, fit in fits.items()}
    lines = [
        f"{count} steps: error {fit.error_before:.2f} -> {fit.error:.2f} grey levels" for count, fit in fits.items()
    ]
    lines.append(f"Saved {options.output_dir}; other step counts keep the default mix")
    return Report({"output_dir": options.output_dir, "errors": errors}, lines)
