"""Where a dataset's files are: in a folder, or on the Hub, from which only those that are asked for are fetched."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from ..runtime.locations import locate
from ..runtime.progress import progress_bar
from .config import DataConfig
from .folders import CONTAINER_SUFFIXES, TABLE_SUFFIXES, TIFF_SUFFIXES, Listing, kind_of_file, list_folder

DOWNLOAD_THREADS = 8


@dataclass(frozen=True)
class Place:
    name: str
    location: str
    listing: Listing
    fetch: Callable[[Sequence[str]], Path]  # returns the folder in which those files now lie
    hub_id: str | None = None

    def card(self) -> dict[str, Any]:
        """The metadata of a dataset's README."""
        if "README.md" not in self.listing.files:
            return {}
        from huggingface_hub import metadata_load

        path = self.fetch(["README.md"]) / "README.md"
        with suppress(Exception):  # any other README is no dataset's card
            return metadata_load(path) or {}
        return {}


def find_place(config: DataConfig) -> Place:
    name = str(config.train_data_dir if config.dataset_name is None else config.dataset_name)
    path = Path(name)
    if path.is_file():
        if kind_of_file(path.name) not in ("table", "container") and path.suffix.lower() not in TIFF_SUFFIXES:
            kinds = ", ".join((*TABLE_SUFFIXES, *CONTAINER_SUFFIXES))
            raise InputError(f"{name} is not a dataset file ({kinds}) or a TIFF stack; for pictures name a folder")
        folder = path.absolute().parent.resolve()
        return Place(path.name, str(folder / path.name), Listing([path.name]), lambda names: folder)
    if path.exists() or config.dataset_name is None:
        folder = path.resolve()
        return Place(folder.name, str(folder), list_folder(path), lambda names: folder)
    if kind_of_file(path.name) != "other":
        raise InputError(f"the dataset {name} does not exist")
    return _on_the_hub(locate(name, "dataset")[0], config.cache_dir)


def _on_the_hub(name: str, cache_dir: str | Path | None) -> Place:
    import huggingface_hub as hub

    options: dict[str, Any] = {"repo_type": "dataset", "cache_dir": cache_dir}
    try:
        info = hub.HfApi().dataset_info(name)
    except Exception as error:  # the client, its HTTP library and the network each raise their own
        with suppress(Exception):
            folder = Path(hub.snapshot_download(name, local_files_only=True, **options))
            return Place(name, name, list_folder(folder), lambda names: folder, name)
        raise InputError(
            f"cannot load the dataset {name} from the Hub, and no folder has that name: {first_line(error)}"
        ) from error

    def download(file: str, revision: str | None) -> str:
        path = hub.hf_hub_download(name, file, revision=revision, **options)
        return path[: len(path) - len(os.path.normpath(file))]

    def fetch(names: Sequence[str]) -> Path:
        try:
            download(names[0], None)  # by its branch, so that the cache can be found offline
            with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
                folders = pool.map(download, names, [info.sha] * len(names))
                return Path(list(progress_bar("Downloading", len(names), iterable=folders))[0])
        except Exception as error:
            raise InputError(f"cannot download the dataset {name}: {first_line(error)}") from error

    return Place(name, name, Listing(sorted(sibling.rfilename for sibling in info.siblings or [])), fetch, name)
