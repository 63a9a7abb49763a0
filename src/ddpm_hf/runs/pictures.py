"""Pictures that commands write: a numbered series with its grid, and single sheets."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from ..errors import InputError
from . import legacy
from .legacy import GRID_PICTURES
from .names import GRID
from .output_folder import OutputFolder


def _numbered(number: int) -> str:
    return f"{number:06d}.png"


class PictureFolder(OutputFolder):
    """000000.png, 000001.png, ... and their grid."""

    def __init__(self, root: str | os.PathLike) -> None:
        super().__init__(root, "pictures")

    def check_room(self, count: int, overwrite: bool) -> None:
        """Refuse, before the work is done, unless `count` pictures may be written."""
        if not self.list.path.exists():
            self.list.adopt(legacy.picture_entries(self.root))
        wanted = {*map(_numbered, range(count)), GRID}
        self.check_free(sorted(wanted.intersection(os.listdir(self.root))))
        if any(map(self.exists, self.listed())) and not overwrite:
            raise InputError(
                f"{self.root} holds earlier pictures; choose another --output_dir or pass --overwrite_output_dir"
            )

    def write_all(self, batches: Iterable[Sequence[Image.Image]], columns: int | None = None) -> Path:
        """Returns the grid's path. Pictures land batch by batch, or all at the end if they replace earlier ones."""
        from ..images import grid

        earlier = [name for name in self.listed() if self.exists(name)]
        count, first = 0, list[Image.Image]()
        with self.staging() as staging:
            for batch in batches:
                for picture in batch:
                    picture.save(staging / _numbered(count))
                    count += 1
                first += batch[: GRID_PICTURES - len(first)]
                if not earlier:
                    self.commit(staging, durable=False)
            grid(first, columns).save(staging / GRID)
            self.commit(staging, replacing=earlier, durable=bool(earlier))
        return self.root / GRID


def write_sheet(picture: Image.Image, folder: str | os.PathLike, name: str) -> Path:
    """In place of our last one of that name; beside a file that is someone else's."""
    with OutputFolder(folder, "sheets") as output:
        return output.write(output.free_name(name), picture.save)
