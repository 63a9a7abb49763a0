"""Show the data as training will see it."""

import argparse
from contextlib import nullcontext

from ..data.config import DataConfig
from ..runs.names import GRID
from .arguments import Report, add_config, add_data_shorthand, at_least, path, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_shorthand(parser)
    add_config(parser, DataConfig)
    parser.add_argument("--output_dir", type=path, help=f"write the first pictures here, numbered, with {GRID}")
    parser.add_argument("--num_images", type=at_least(1), default=64, help="how many (default: %(default)s)")
    parser.add_argument("--overwrite_output_dir", action="store_true", help="replace earlier pictures there")


def run(args: argparse.Namespace) -> Report:
    config = read_config(args, DataConfig)
    import numpy as np
    import torch

    from ..data.cache import choose_size, prepare
    from ..data.report import class_counts, class_sheet, describe
    from ..data.sources import open_source
    from ..images import grid, to_pil
    from ..runs.pictures import PictureFolder
    from ..storage import cache_root

    source = open_source(config)
    with PictureFolder(args.output_dir) if args.output_dir else nullcontext() as folder:
        if folder:
            folder.protect(source.files())
            folder.check_room(min(args.num_images, len(source)), args.overwrite_output_dir)
        pictures = prepare(source, config, choose_size(source, config), config.channels)
        chosen, columns = class_sheet(pictures)
        cells = [
            to_pil(pictures.batch(np.array([index])) if index >= 0 else torch.ones(1, *pictures.shape))[0]
            for index in chosen
        ]
        if folder:
            shown = np.arange(min(args.num_images, len(pictures)))
            batches = (to_pil(pictures.batch(shown[start : start + 64])) for start in shown[::64])
            sheet = folder.write_all(batches, lambda first: grid(cells if source.class_names else first, columns))
        else:
            sheet = cache_root(config.cache_dir) / f"inspect-{pictures.digest[:8]}.png"
            grid(cells, columns).save(sheet)
    data = {
        "count": len(pictures),
        "size": pictures.size,
        "channels": pictures.channels,
        "value_ranges": pictures.ranges,
        "duplicates": len(pictures) - len(pictures.distinct),
        "split": source.split,
        "classes": class_counts(source, pictures),
        "passed_over": source.passed_over,
        "damaged": pictures.damaged,
        "notes": source.notes,
        "grid": str(sheet),
    }
    return Report(data, [*describe(source, pictures, every_class=True), f"Grid: {sheet}"])
