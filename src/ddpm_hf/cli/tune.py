"""Save a copy of a model with its fast sampler fitted."""

import argparse
from pathlib import Path

from .arguments import Report, add_model, at_least, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("--output_dir", type=path, required=True, help="a new folder for the copy")
    add("--overwrite_output_dir", action="store_true", help="replace the model that is there")
    add("--step_counts", type=at_least(1), nargs="+", metavar="N", help="default: 4 5 6 8 10 12 15 20")
    add("--num_images", type=at_least(4), help="trajectories: half to fit, half to check (default: 64)")
    add("--seed", type=at_least(0), default=0, help="of their noise (default: %(default)s)")


def run(args: argparse.Namespace) -> Report:
    from ..hub.export import export_copy
    from ..hub.origin import Origin
    from ..loading import load_resolved, resolve_model
    from ..runs.model_folder import ModelFolder

    with ModelFolder(args.output_dir) as folder:
        location = resolve_model(args.model)
        is_same_model = folder.check_takes_copy_of(Path(location), args.overwrite_output_dir)
        pipeline, origin = load_resolved(location, allow_pickle=args.allow_pickle), Origin.of(location)
        fits = pipeline.tune(args.step_counts, args.num_images, args.seed)
        export_copy(pipeline, origin, folder, is_same_model)
    errors = {count: {"before": fit.error_before, "after": fit.error} for count, fit in fits.items()}
    lines = [
        f"{count} steps: error {fit.error_before:.2f} -> {fit.error:.2f} grey levels" for count, fit in fits.items()
    ]
    lines.append(f"Saved {args.output_dir}; other step counts keep the default mix")
    return Report({"output_dir": str(args.output_dir), "errors": errors}, lines)
