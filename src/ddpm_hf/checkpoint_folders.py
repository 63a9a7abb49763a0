"""Finding `checkpoint-STEP` folders, and telling a whole one from a damaged one."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from .errors import InputError
from .notes import KEY
from .storage import checksum, files_under

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SPARE_PREFIX = "spare-"
STATE_JSON, STATE_TENSORS = "training_state.json", "training_state.safetensors"


class DamagedCheckpoint(InputError):
    pass


def checkpoints(run_folder: Path) -> dict[int, Path]:
    """Ours, by step, oldest first. Folders of the same name that hold no training state are someone else's."""
    found = {}
    for folder in run_folder.glob("*checkpoint-*/"):
        match = re.fullmatch(rf"(?:{SPARE_PREFIX})?checkpoint-(\d+)", folder.name)
        if match and ((folder / STATE_JSON).exists() or (folder / STATE_TENSORS).exists()):
            found[int(match[1])] = folder
    return dict(sorted(found.items()))


def _seal(state: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(state, sort_keys=True).encode())


def write_state(folder: Path, state: dict[str, Any]) -> None:
    """Write this last: it vouches for every other file in the folder, and for itself."""
    files = {path.relative_to(folder).as_posix(): checksum(path) for path in files_under(folder)}
    state = {"format_version": FORMAT_VERSION, **state, "files": files}
    (folder / STATE_JSON).write_text(json.dumps(state | {"checksum": _seal(state)}, indent=2) + "\n")


def check_whole(folder: Path, model_only: bool = False) -> dict[str, Any]:
    """The checkpoint's state, if its files are as they were written."""
    name = STATE_JSON
    with suppress(OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        state = json.loads((folder / STATE_JSON).read_text())
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} has checkpoint format version {state['format_version']}; upgrade ddpm-hf to open it"
            )
        if state.pop("checksum") == _seal(state):
            for name, expected in state["files"].items():
                if not (model_only and name == STATE_TENSORS) and checksum(folder / name) != expected:
                    break
            else:
                return state
    raise DamagedCheckpoint(f"{folder} is not a whole ddpm-hf checkpoint: {name} is missing or damaged")


def newest_whole(run_folder: Path, after: int = -1) -> Path | None:
    for step, folder in reversed(checkpoints(run_folder).items()):
        if step > after:
            try:
                check_whole(folder)
                return folder
            except DamagedCheckpoint as error:
                logger.warning("%s; passing over it", error)
    return None


def exported_step(run_folder: Path) -> int:
    """The step of the model at the top of a run folder; -1 if there is none."""
    with suppress(OSError, ValueError, KeyError):
        if (run_folder / "model_index.json").exists():
            return json.loads((run_folder / "unet" / "config.json").read_text())[KEY]["training"]["steps"]
    return -1
