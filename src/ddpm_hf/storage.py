"""Writes that a crash or a full disk cannot leave half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

STAGING_PREFIX = ".ddpm-hf-partial-"
RUN_MARKER = "ddpm_hf_run.json"  # in every folder that the trainer writes to
LOG_FILE = "log.jsonl"


def cache_root(cache_dir: str | os.PathLike | None = None) -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(cache_dir or HF_HOME).expanduser() / "ddpm-hf"


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """A folder loses its name first, so that no half-deleted one is ever seen under it."""
    if path.is_dir() and not path.is_symlink():
        doomed = path.with_name(f"{STAGING_PREFIX}old-{path.name}")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _staging(parent: Path, name: str) -> Iterator[Path]:
    staging = parent / f"{STAGING_PREFIX}{name}"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Fill the yielded folder; it becomes `folder` in one rename once all of it is on disk."""
    with _staging(folder.parent, folder.name) as staging:
        yield staging
        for path in [*staging.rglob("*"), staging]:
            _sync(path)
        remove(folder)
        staging.rename(folder)
        _sync(folder.parent)


@contextmanager
def updated_files(folder: Path, last: str = "") -> Iterator[Path]:
    """Fill the yielded folder; once all is on disk each file replaces its namesake in `folder`.

    Weights go first and `last` goes last, so that no file ever describes weights that are not there yet.
    """
    with _staging(folder, "files") as staging:
        yield staging
        files = sorted(files_under(staging), key=lambda path: (path.name == last, path.suffix != ".safetensors"))
        for path in files:
            _sync(path)
        for path in files:
            target = folder / path.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        _sync(folder)
