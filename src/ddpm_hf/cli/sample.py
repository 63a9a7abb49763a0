"""Draw pictures from a model, or change one with it."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..choices import PRECISIONS, SAMPLERS, STEPS_HELP
from .arguments import Report, add_model, at_least, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("--num_images", type=at_least(1), default=16, help="default: %(default)s")
    add("--output_dir", type=path, default="samples", help="default: %(default)s")
    add("--overwrite_output_dir", action="store_true", help="replace earlier pictures there")
    add("--seed", type=at_least(0), default=0, help="with its number, fixes each picture (default: %(default)s)")
    add("--sampler", choices=SAMPLERS, default="fast", help="`ddpm` is the paper's (default: %(default)s)")
    add("--num_inference_steps", type=at_least(1), help=STEPS_HELP)
    add("--precision", choices=PRECISIONS, default="auto", help="default: %(default)s")
    add("--batch_size", type=at_least(1), help="default: by the picture size and the hardware")
    add("--class_labels", nargs="+", metavar="CLASS", help="names or numbers, taken in turn")
    add("--guidance_scale", type=float, default=1.0, help="above 1, follow the class more closely")
    add("--image", type=path, help="a picture to start from")
    add("--strength", type=float, help="0 keeps the picture and 1 ignores it (default: 0.5, or 1 with a mask)")
    add("--mask_image", type=path, help="white where the picture is to be repainted")
    add("--resamples", type=at_least(1), default=4, help="RePaint's passes over each stretch (default: %(default)s)")


def run(args: argparse.Namespace) -> Report:
    from ..runs.pictures import PictureFolder

    with PictureFolder(args.output_dir) as folder:
        folder.protect([args.image, args.mask_image])
        folder.check_room(args.num_images, args.overwrite_output_dir, labelled=bool(args.class_labels))
        from ..classes import find_class, label_rows, same_spelling
        from ..loading import load_pipeline

        pipeline = load_pipeline(args.model, allow_pickle=args.allow_pickle)
        steps = args.num_inference_steps or pipeline.usual_steps(args.sampler)
        names = set(map(same_spelling, pipeline.class_names))
        labels = [
            label
            for given in args.class_labels or []
            for label in ([given] if same_spelling(given) in names else given.split(","))
        ]
        if labels:
            label_rows(pipeline.unet, labels, len(labels))  # refuse an unknown class before any picture is written
        named = [pipeline.class_names[find_class(pipeline.class_names, label)] for label in labels]
        make_grid = partial(_grid, pipeline, len(labels) if len(labels) > 1 else None)
        sheet = folder.write_all(_batches(pipeline, args, steps, labels), make_grid, named)
    data = {
        "count": args.num_images,
        "output_dir": str(args.output_dir),
        "grid": str(sheet),
        "sampler": args.sampler,
        "steps": steps,
    }
    return Report(data, [f"Wrote {args.num_images:,} pictures and {sheet}"], is_on_disk=True)


def _grid(pipeline: Any, columns: int | None, pictures: list[Any]) -> Any:
    from ..images import grid

    encoding = pipeline.encoding
    return grid([encoding.to_picture(values) for values in pictures] if encoding.is_deep else pictures, columns)


def _batches(pipeline: Any, args: argparse.Namespace, steps: int, labels: list[str]) -> Iterator[list[Any]]:
    from tqdm.auto import tqdm

    count, size = args.num_images, args.batch_size or pipeline.batch_size_hint
    options = {
        name: getattr(args, name)
        for name in ("sampler", "precision", "guidance_scale", "image", "strength", "mask_image", "resamples")
    }
    options["output_type"] = "data" if pipeline.encoding.is_deep else "pil"
    pipeline.set_progress_bar_config(leave=False)
    with tqdm(total=count, desc="Sampling", unit=" pictures", leave=False, disable=count <= size) as progress:
        for start in range(0, count, size):
            numbers = range(start, min(start + size, count))
            chosen = [labels[number % len(labels)] for number in numbers] if labels else None
            yield pipeline.sample_numbered(numbers, args.seed, steps, class_labels=chosen, **options)
            progress.update(len(numbers))
