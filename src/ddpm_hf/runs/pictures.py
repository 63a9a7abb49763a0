"""Pictures that commands write: a numbered series with its grid, and single sheets."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import InputError, flag
from ..runtime.choices import GRID_PICTURES
from . import legacy
from .names import GRID, METADATA
from .output_folder import OutputFolder


def _numbered(number: int, suffix: str = ".png") -> str:
    return f"{number:06d}{suffix}"


class PictureFolder(OutputFolder):
    """000000.png, 000001.png, ... with their grid, and their labels if they have any."""

    def __init__(self, root: str | os.PathLike) -> None:
        super().__init__(root, "pictures")

    def check_room(self, count: int, overwrite: bool, labelled: bool = False) -> None:
        """Refuse, before the work is done, unless `count` pictures may be written."""
        if not self.file_list.path.exists():
            self.file_list.adopt(legacy.picture_entries(self.root))
        wanted = {_numbered(number, suffix) for number in range(count) for suffix in (".png", ".tif")}
        wanted |= {GRID, METADATA} if labelled else {GRID}
        self.check_free(sorted(wanted.intersection(os.listdir(self.root))))
        if any(map(self.exists, self.listed())) and not overwrite:
            raise InputError(
                f"{self.root} holds earlier pictures; choose another {flag('output_dir')} "
                f"or pass {flag('overwrite_output_dir', True)}"
            )

    def write_all(
        self,
        batches: Iterable[Sequence[Any]],
        make_grid: Callable[[list[Any]], Image.Image],
        labels: Sequence[str] = (),
    ) -> Path:
        """Returns the grid's path. Pictures land batch by batch, or all at the end if they replace earlier ones.

        They are PIL images, or (H, W, C) arrays of deep values. `labels` are taken in turn.
        """
        earlier = [name for name in self.listed() if self.exists(name)]
        names, first = list[str](), list[Any]()
        with self.staging() as staging:
            for batch in batches:
                for picture in batch:
                    names.append(_save(picture, staging, len(names)))
                first += list(batch[: GRID_PICTURES - len(first)])
                if not earlier:
                    self.commit(staging, durable=False)
            make_grid(first).save(staging / GRID)
            if labels:
                rows = ({"file_name": name, "label": label} for name, label in zip(names, cycle(labels)))
                (staging / METADATA).write_text("".join(json.dumps(row) + "\n" for row in rows))
            self.commit(staging, replacing=earlier, durable=bool(earlier))
        return self.root / GRID


def _save(picture: Any, folder: Path, number: int) -> str:
    from ..images.encoding import save_values, suffix_for

    if isinstance(picture, Image.Image):
        picture.save(folder / (name := _numbered(number)))
    else:
        save_values(picture, folder / (name := _numbered(number, suffix_for(picture))))
    return name


class SheetFolder(OutputFolder):
    """Single pictures. Its lock is held only while one is written, so commands in one folder can wait their turn."""

    def __init__(self, root: str | os.PathLike) -> None:
        super().__init__(root, "sheets", patience=60)


def write_sheet(picture: Image.Image, folder: str | os.PathLike, name: str) -> Path:
    """In place of our last one of that name; beside a file that is someone else's."""
    with SheetFolder(folder) as output:
        return output.write(output.free_name(name), picture.save)
