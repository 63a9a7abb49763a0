"""Finding `checkpoint-STEP` folders, and telling a whole one from a damaged one."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from ..errors import InputError
from ..runtime.storage import checksum, files_under
from .names import SPARE_PREFIX, STATE_JSON, STATE_TENSORS

logger = logging.getLogger(__name__)

FORMAT_VERSION = 4


class DamagedCheckpoint(InputError):
    pass


def checkpoints(run_folder: Path) -> dict[int, Path]:
    """Return a run's checkpoints by step, oldest first. Such a folder with no training state is someone else's."""
    found = {}
    for folder in sorted(run_folder.glob("*checkpoint-*"), reverse=True):  # so a spare yields to its namesake
        match = re.fullmatch(rf"(?:{SPARE_PREFIX})?checkpoint-(\d+)", folder.name)
        if match and not folder.is_file() and _may_hold_state(folder):
            found[int(match[1])] = folder
    return dict(sorted(found.items()))


def _may_hold_state(folder: Path) -> bool:
    try:
        return bool({STATE_JSON, STATE_TENSORS}.intersection(os.listdir(folder)))
    except OSError:  # a link to a disk that is away, or no permission: `check_whole` will say which
        return os.path.lexists(folder)


def _seal(state: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(state, sort_keys=True).encode())


def write_state(folder: Path, state: dict[str, Any]) -> None:
    """Write a checkpoint's state, with checksums of itself and of every other file. So it is written last."""
    files = {path.relative_to(folder).as_posix(): checksum(path) for path in files_under(folder)}
    state = {"format_version": FORMAT_VERSION, **state, "files": files}
    (folder / STATE_JSON).write_text(json.dumps(state | {"checksum": _seal(state)}, indent=2) + "\n")


@contextmanager
def _reading(folder: Path, name: str) -> Iterator[None]:
    """Explain an error in reading a checkpoint's file. One that cannot be opened may be whole, so is not damaged."""
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError) as error:
        for link in (folder, folder / name):
            if link.is_symlink() and not link.exists():
                raise InputError(f"cannot read {link}: it links to {os.readlink(link)}, which is not there") from error
        raise DamagedCheckpoint(f"{folder} is not a whole ddpm-hf checkpoint: {name} is missing or damaged") from error
    except OSError as error:
        raise InputError(f"cannot read {folder / name}: {error.strerror}") from error


def read_state(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's position, settings and checksums."""
    with _reading(folder, STATE_JSON):
        state = json.loads((folder / STATE_JSON).read_bytes())
        if (version := state["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{folder} has checkpoint format version {version}; upgrade ddpm-hf to open it")
        if state.pop("checksum") != _seal(state):
            raise ValueError("the checksum differs")
    return state


def check_whole(folder: Path, model_only: bool = False) -> None:
    """Require that a checkpoint's files are as they were written."""
    for name, expected in read_state(folder)["files"].items():
        with _reading(folder, name):
            if not (model_only and name == STATE_TENSORS) and checksum(folder / name) != expected:
                raise ValueError("the checksum differs")


def newest_whole(run_folder: Path, after: int = -1) -> Path | None:
    for step, folder in reversed(checkpoints(run_folder).items()):
        if step > after:
            try:
                check_whole(folder)
                return folder
            except DamagedCheckpoint as error:
                logger.warning("%s; passing over it", error)
    return None
