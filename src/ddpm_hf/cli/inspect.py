"""Show the data as training will see it."""

import argparse
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ..config.data import DataConfig
from ..config.options import option
from ..runs.names import GRID
from .arguments import Report, add_config, add_data_shorthand, read_config


@dataclass(frozen=True, kw_only=True)
class InspectOptions(DataConfig):
    output_dir: str | Path | None = option(None, f"write the first pictures here, with {GRID}", group="pictures")
    num_images: int = option(64, "how many of them", within=(1,))
    overwrite_output_dir: bool = option(False, "replace earlier pictures there")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_shorthand(parser)
    add_config(parser, InspectOptions)


def run(args: argparse.Namespace) -> Report:
    config = read_config(args, InspectOptions)
    import numpy as np
    import torch

    from ..data.cache import choose_size, prepare
    from ..data.report import class_counts, class_sheet, describe
    from ..data.sources import open_source
    from ..images import grid, to_pil
    from ..runs.pictures import PictureFolder, numbered_stems
    from ..runtime.storage import cache_root

    source = open_source(config)
    stems = numbered_stems(min(config.num_images, len(source)))
    with PictureFolder(config.output_dir) if config.output_dir else nullcontext() as folder:
        if folder:
            folder.protect(source.files())
            folder.check_room(stems, config.overwrite_output_dir)
        pictures = prepare(source, config, choose_size(source, config), config.channels)
        chosen, columns = class_sheet(pictures)
        cells = [
            to_pil(pictures.batch(np.array([index])) if index >= 0 else torch.ones(1, *pictures.shape))[0]
            for index in chosen
        ]
        if folder:
            shown = np.arange(min(config.num_images, len(pictures)))
            batches = (to_pil(pictures.batch(shown[start : start + 64])) for start in shown[::64])
            sheet = folder.write_all(
                stems, batches, lambda first: grid(cells if source.class_names else first, columns)
            )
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
