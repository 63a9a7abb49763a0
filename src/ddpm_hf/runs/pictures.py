"""The pictures that commands write, and telling them from a user's so that they are never taken for data."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from ..config.options import GRID_PICTURES
from ..errors import InputError, flag
from ..runtime.exits import Extras
from .names import BOOKKEEPING, GRID, METADATA, PREVIEWS, RUN_MARKER, SAMPLES, SET_ASIDE_PREFIX
from .output_folder import FileList, OutputFolder

GRID_CELL = (512, 512)  # larger pictures are shrunk to fit


def numbered_stems(count: int) -> list[str]:
    return [f"{number:06d}" for number in range(count)]


class PictureFolder(OutputFolder):
    """A folder of pictures such as 000000.png, and their labels if they have any.

    Their grid lies beside the folder, where no tool takes it for one more sample.
    """

    def __init__(self, root: str | os.PathLike) -> None:
        super().__init__(root, "pictures")

    def check_room(self, stems: Sequence[str], overwrite: bool, labelled: bool = False) -> None:
        """Refuse, before the work is done, unless pictures may be written under these names."""
        names = Counter(f"{stem}.png".casefold() for stem in stems)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise InputError(f"two pictures would both be written as {repeated[0]}; rename a condition")
        wanted = {stem + suffix for stem in stems for suffix in (".png", ".tif")}
        wanted |= {METADATA} if labelled else set()
        present = set(os.listdir(self.root))
        self.check_free(sorted(name for name in wanted if name.partition("/")[0] in present))
        if any(map(self.exists, self.listed())) and not overwrite:
            raise InputError(
                f"{self.root} holds earlier pictures; choose another {flag('output_dir')} "
                f"or pass {flag('overwrite_output_dir', True)}"
            )

    def write_all(
        self,
        stems: Sequence[str],
        batches: Iterable[Sequence[Any]],
        make_grid: Callable[[list[Any]], Image.Image],
        labels: Sequence[str] = (),
        encoding: Any = None,
    ) -> Path | None:
        """Write the pictures and their grid, and return the grid's path if it could be written.

        They are PIL images, or (H, W, C) arrays in a model's `Encoding`, and `labels` are taken in turn. They land
        batch by batch, or all at the end if they replace earlier ones.
        """
        earlier = [name for name in self.listed() if self.exists(name)]
        names, first = list[str](), list[Any]()
        with self.staging() as staging:
            for batch in batches:
                for picture in batch:
                    names.append(_save(picture, staging, stems[len(names)], bool(encoding and encoding.has_bands)))
                    if len(first) < GRID_PICTURES:
                        shown = picture if isinstance(picture, Image.Image) else encoding.to_picture(picture)
                        first.append(ImageOps.contain(shown, GRID_CELL) if max(shown.size) > max(GRID_CELL) else shown)
                if not earlier:
                    self.commit(staging, durable=False)
            if labels:
                rows = ({"file_name": name, "label": label} for name, label in zip(names, cycle(labels)))
                (staging / METADATA).write_text("".join(json.dumps(row) + "\n" for row in rows))
            self.commit(staging, replacing=earlier, durable=bool(earlier))
        root = Path(os.path.abspath(self.root))
        with Extras().attempt("write the grid beside the pictures", (OSError, InputError)):
            return write_grid(make_grid(first), root.parent, f"{root.name}-{GRID}")
        return None


def _save(picture: Any, folder: Path, stem: str, has_bands: bool) -> str:
    from ..images.encoding import save_values, suffix_for

    if "/" in stem:
        (folder / stem).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(picture, Image.Image):
        picture.save(folder / (name := f"{stem}.png"))
    else:
        save_values(picture, folder / (name := stem + suffix_for(picture)), has_bands)
    return name


class GridFolder(OutputFolder):
    """A folder for single grids and figures. It is locked only while one is written, so commands wait their turn."""

    def __init__(self, root: str | os.PathLike) -> None:
        super().__init__(root, "sheets", timeout=60)


def write_grid(picture: Image.Image, folder: str | os.PathLike, name: str) -> Path:
    """Write a grid in place of our last one of that name, or beside a file that is someone else's."""
    with GridFolder(folder) as output:
        return output.write(output.free_name(name), picture.save)


def our_pictures(folder: Path, entries: Collection[str]) -> tuple[set[str], set[str]]:
    """Return a folder's samples with their metadata, and all our other pictures at or below it."""
    samples, grids = set[str](), set[str]()
    if BOOKKEEPING in entries:
        samples, grids = _listed(folder, "pictures"), _listed(folder, "sheets") | _listed(folder, "model")
    if RUN_MARKER in entries:  # earlier releases kept no list
        patterns = (SAMPLES, f"{PREVIEWS}/step-*.png")
        for pattern in (*patterns, *(f"{SET_ASIDE_PREFIX}*/{name}" for name in patterns)):
            grids |= {path.relative_to(folder).as_posix() for path in folder.glob(pattern)}
    return samples - {GRID}, grids | samples & {GRID}


def _listed(folder: Path, purpose: str) -> set[str]:
    """Return our files by name and size, which is enough to leave one out and far quicker than its checksum."""
    names = set()
    for name, entries in FileList(folder, purpose).entries.items():
        with suppress(OSError):
            if (folder / name).stat().st_size in (entry.size for entry in entries):
                names.add(name)
    return names
