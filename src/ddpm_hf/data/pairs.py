"""Pairs each target with its condition: the picture of the same name in another folder."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError, flag
from ..runtime.names import same_spelling
from ..runtime.storage import cache_root
from .files import Item, find_pictures, list_folder
from .report import some


def _key(item: Item) -> str:
    """Return a picture's relative name without its suffix."""
    return same_spelling(posixpath.splitext(item.name)[0])


class ConditionFolder:
    def __init__(self, folder: str | Path, cache: Path) -> None:
        root = Path(folder).resolve()
        listing = list_folder(root)
        # Our own samples are left out of data, unless they are all that there is.
        self.items = (
            find_pictures(root, listing.files, cache).items or find_pictures(root, listing.samples, cache).items
        )
        if not self.items:
            raise InputError(f"{folder} holds no pictures")
        self.by_key: dict[str, Item] = {}
        for item in self.items:
            if (other := self.by_key.setdefault(_key(item), item)) is not item:
                raise InputError(f"{other.name} and {item.name} in {folder} differ only in their suffix; keep one")

    def partners(self, targets: Sequence[Item]) -> list[Item]:
        """Find each target's condition."""
        if alone := [target.name for target in targets if _key(target) not in self.by_key]:
            raise InputError(f"{len(alone):,} pictures have no partner in {flag('condition_dir')}: {some(alone)}")
        return [self.by_key[_key(target)] for target in targets]

    def notes(self, targets: Sequence[Item]) -> list[str]:
        used = set(map(_key, targets))
        alone = [item.name for key, item in self.by_key.items() if key not in used]
        return [f"{len(alone):,} conditions have no target, and are left out: {some(alone)}"] if alone else []


def condition_files(location: str | Path) -> dict[str, str]:
    """List the paths of one picture, or of those in a folder, by their relative names without the suffix."""
    path = Path(location)
    if path.is_file():
        return {path.stem: str(path)}
    items = ConditionFolder(path, cache_root()).by_key
    if packed := [item.name for item in items.values() if item.row.name != item.path]:
        raise InputError(f"{packed[0]} lies in an archive, array or stack; conditions must be files of their own")
    return {key: item.path for key, item in items.items()}
