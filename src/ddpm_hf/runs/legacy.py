"""Folders from releases that kept no list of their files: what in them can be shown, or presumed, to be ours."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from ..config.options import GRID_PICTURES
from ..errors import InputError
from ..models.info import KEY
from . import names
from .checkpoints import checkpoints, read_state
from .file_list import Entry

_CARD_SIGNS = (b"library_name:", b"license:", b"A denoising diffusion model (")


def _notes(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())[KEY]
    return {}


def read_marker(root: Path) -> dict[str, Any]:
    """The flags of the run in a folder; empty if there is none."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((root / names.RUN_MARKER).read_bytes()))
    return {}


def exported_step(root: Path) -> int:
    """The step of the model at the top of a run folder; -1 if there is none."""
    training = _notes(root / names.UNET_CONFIG).get("training", {}) if (root / names.INDEX).exists() else {}
    return training.get("steps", -1)


def current_step(root: Path) -> int:
    """As `exported_step`, but -1 if the run has since gone back to an earlier checkpoint."""
    step = exported_step(root)
    is_abandoned = any(root.glob(f"{names.SET_ASIDE_PREFIX}*-checkpoint-{step}")) and step not in checkpoints(root)
    return -1 if is_abandoned else step


def card_name(root: Path) -> str | None:
    """A run wrote its card beside the README only where that was someone else's."""
    readme = root / names.README
    if not (root / names.INDEX).exists():
        return None
    if not (root / names.RUN_MARKER).exists():
        return names.README if readme.is_file() else None
    if (root / names.CARD_BESIDE_README).is_file():
        return names.CARD_BESIDE_README
    is_card = readme.is_file() and any(sign in readme.read_bytes().replace(b"\0", b"") for sign in _CARD_SIGNS)
    return names.README if is_card else None


def model_entries(root: Path) -> dict[str, Entry]:
    """Checkpoints vouch for themselves and for equal weights at the top. The other files only look like ours."""
    is_run = "seed" in read_marker(root)
    if not is_run and "fast_sampler" not in _notes(root / names.SCHEDULER_CONFIG):
        return {}
    entries = {}
    for folder in checkpoints(root).values():
        with suppress(InputError, OSError):
            for name, expected in read_state(folder)["files"].items():
                entries[f"{folder.name}/{name}"] = Entry((folder / name).stat().st_size, expected)
            entries[f"{folder.name}/{names.STATE_JSON}"] = Entry.of(folder / names.STATE_JSON)
    vouched = {entry.checksum for entry in entries.values()}
    likely = []
    if not is_run or exported_step(root) >= 0:
        likely += [*names.MODEL_FILES, names.SAMPLES, card_name(root) or names.INDEX]
    if is_run:
        previews = [f"{names.PREVIEWS}/{path.name}" for path in root.glob(f"{names.PREVIEWS}/step-{'[0-9]' * 7}.png")]
        likely += [names.RUN_MARKER, names.LOG, *previews]
    for name in likely:
        if (root / name).is_file():
            entry = Entry.of(root / name, "presumed")
            entries[name] = (
                Entry(entry.size, entry.checksum) if name == names.WEIGHTS and entry.checksum in vouched else entry
            )
    return entries


def picture_entries(root: Path) -> dict[str, Entry]:
    """Numbered pictures are ours if the grid is the very one that they make, and none is newer than it."""
    from ..images import grid

    numbered: list[Path] = []
    while (path := root / f"{len(numbered):06d}.png").is_file():
        numbered.append(path)
    if not numbered:
        return {}
    with suppress(OSError, ValueError), Image.open(root / names.GRID) as sheet:
        shown = [Image.open(path).copy() for path in numbered[:GRID_PICTURES]]
        columns = round(sheet.width / (grid(shown[:1]).width - 2))
        written = (root / names.GRID).stat().st_mtime
        is_later = any(path.stat().st_mtime > written for path in numbered[GRID_PICTURES:])
        if not is_later and grid(shown, columns).tobytes() == sheet.tobytes():
            return {path.name: Entry.of(path) for path in (*numbered, root / names.GRID)}
    return {}
