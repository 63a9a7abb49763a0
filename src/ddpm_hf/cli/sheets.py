"""A folder of numbered PNGs with their grid."""

from pathlib import Path
from typing import Any

from ..errors import InputError

GRID, GRID_PICTURES = "grid.png", 100


class PictureFolder:
    """Earlier output is refused at once, or with `overwrite` removed when the first new picture is ready."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder, self.count, self.first = folder, 0, list[Any]()
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--output_dir {folder} is a file")
        self.earlier = [*folder.glob("[0-9]" * 6 + ".png"), *folder.glob(GRID)]
        if self.earlier and not overwrite:
            raise InputError(
                f"{folder} holds earlier pictures; choose another --output_dir or pass --overwrite_output_dir"
            )

    def add(self, pictures: list[Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        while self.earlier:
            self.earlier.pop().unlink()
        for picture in pictures:
            with (self.folder / f"{self.count:06d}.png").open("xb") as file:
                picture.save(file)
            self.count += 1
        self.first += pictures[: GRID_PICTURES - len(self.first)]

    def finish(self, columns: int | None = None) -> Path:
        from ..images import grid

        grid(self.first, columns).save(self.folder / GRID)
        return self.folder / GRID
