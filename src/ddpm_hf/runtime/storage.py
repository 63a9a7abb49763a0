"""Checksums, and the cache's writes, which a crash or a full disk cannot leave half done."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

STAGING_PREFIX = ".ddpm-hf-partial-"
# What network and FUSE file systems answer where they cannot sync, most often for a folder.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)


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


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def follow_umask(path: Path) -> None:
    """Give a file the mode of a new one beside it. safetensors makes its files private, whatever the umask."""
    probe = path.with_name(f"{STAGING_PREFIX}{uuid.uuid4().hex}")
    probe.touch()
    try:
        with suppress(OSError):  # some file systems have no modes
            shutil.copymode(probe, path)
    finally:
        probe.unlink()


@contextmanager
def new_cache_folder(folder: Path) -> Iterator[Path]:
    """Fill the yielded folder; it replaces `folder`, which lies under `cache_root`, once all of it is on disk."""
    staging, old = (folder.with_name(f"{STAGING_PREFIX}{kind}{folder.name}") for kind in ("", "old-"))
    for leftover in (staging, old):
        shutil.rmtree(leftover, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in [*staging.rglob("*"), staging]:
            sync(path)
        if folder.exists():
            folder.rename(old)
        staging.rename(folder)
        sync(folder.parent)
    finally:
        for leftover in (staging, old):
            shutil.rmtree(leftover, ignore_errors=True)
