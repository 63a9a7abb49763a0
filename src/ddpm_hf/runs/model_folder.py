"""A folder with a model at its top."""

__lazy_modules__ = ["ddpm_hf.models.info"]  # it imports torch, and `figure loss` does without

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from ..errors import InputError, flag
from ..models.info import ModelInfo
from ..runtime.storage import checksum
from .checkpoints import checkpoints, newest_whole, read_state
from .names import (
    CARD_BESIDE_README,
    INDEX,
    LOG,
    MODEL_FILES,
    PREVIEWS,
    README,
    RUN_MARKER,
    SAMPLES,
    SET_ASIDE_PREFIX,
    STATE_JSON,
    UNET_CONFIG,
    WEIGHTS,
)
from .output_folder import Entry, OutputFolder

_CARD_NAMES = re.compile(r"README\.md|model_card(-\d+)?\.md")
_CARD_SIGNS = (b"library_name:", b"license:", b"A denoising diffusion model (")


def read_marker(root: Path) -> dict[str, Any]:
    """Return the flags of the run in a folder; empty if there is none."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((root / RUN_MARKER).read_bytes()))
    return {}


class ModelFolder(OutputFolder):
    """An output folder that holds a model and its card."""

    def __init__(self, root: str | os.PathLike) -> None:
        super().__init__(root, "model")

    def __enter__(self) -> Self:
        for folder in (self.root.resolve(), *self.root.resolve().parents):
            if (folder / STATE_JSON).exists():
                raise InputError(f"{folder} is a checkpoint, which changing would ruin; write to another folder")
        super().__enter__()
        try:
            if not self.file_list.path.exists():
                self.file_list.adopt(self._entries_without_list())
        except BaseException:
            self.__exit__()
            raise
        return self

    @property
    def holds_a_run(self) -> bool:
        return self.exists(RUN_MARKER) or bool(checkpoints(self.root))

    @property
    def model_location(self) -> Path:
        """The folder to load: the top, where each checkpoint is mirrored. Release 0.1.0 left that behind, or empty."""
        is_mirrored = self.exists(INDEX) and self.file_list.path.exists() and self.standing(INDEX) != "presumed"
        if is_mirrored or not self.exists(RUN_MARKER):
            return self.root
        step = self._exported_step()
        if any(self.root.glob(f"{SET_ASIDE_PREFIX}*-checkpoint-{step}")) and step not in checkpoints(self.root):
            step = -1  # the run has since gone back to an earlier checkpoint
        return newest_whole(self.root, after=step) or self.root

    @property
    def card_name(self) -> str | None:
        """The name of the model's card, however it has been edited. A README that was there first is not."""
        listed = [name for name in self.listed() if _CARD_NAMES.fullmatch(name) and (self.root / name).is_file()]
        if listed or INDEX in self.file_list.entries:
            return listed[-1] if listed else None
        return self._card_without_list()

    def read_info(self) -> ModelInfo:
        """Return what the model at the top records; an empty record if there is no readable model."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            return ModelInfo.from_config(json.loads((self.root / UNET_CONFIG).read_bytes()))
        return ModelInfo()

    def name_for_new_card(self) -> str:
        return README if self.is_free(README) else self.free_name(CARD_BESIDE_README)

    def has_weights_of(self, other: Path) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.exists(INDEX) and checksum(self.root / WEIGHTS) == checksum(other / WEIGHTS)
        return False

    def check_takes_copy_of(self, source: Path, files: Sequence[str], overwrite: bool) -> bool:
        """Refuse unless a changed copy of `source` may write its `files` here; returns whether it is here now."""
        is_same = self.has_weights_of(source) or source.resolve() == self.model_location.resolve()
        if self.holds_a_run and not is_same:
            raise InputError(f"{self.root} holds another model's run; choose another {flag('output_dir')}")
        self.check_free(files if is_same else (*files, SAMPLES))
        if (self.exists(INDEX) or self.holds_a_run) and not overwrite:
            raise InputError(
                f"{self.root} is not empty: it holds a model. Choose another {flag('output_dir')}, "
                f"or replace that model with {flag('overwrite_output_dir', True)}"
            )
        return is_same

    # Folders without a list: runs of release 0.1.0, and models that were saved by other means

    def _exported_step(self) -> int:
        """Return the step of the model at the top; -1 if there is none."""
        steps = self.read_info().history.steps
        return steps if steps is not None and self.exists(INDEX) else -1

    def _card_without_list(self) -> str | None:
        """Find the card by its name and its looks. A run wrote it beside the README where that was someone else's."""
        readme = self.root / README
        if not self.exists(INDEX):
            return None
        if not self.exists(RUN_MARKER):
            return README if readme.is_file() else None
        if (self.root / CARD_BESIDE_README).is_file():
            return CARD_BESIDE_README
        is_card = readme.is_file() and any(sign in readme.read_bytes().replace(b"\0", b"") for sign in _CARD_SIGNS)
        return README if is_card else None

    def _entries_without_list(self) -> dict[str, Entry]:
        """List a run's files. Checkpoints prove themselves and equal weights at the top; the rest are presumed ours."""
        if "seed" not in read_marker(self.root):
            return {}
        entries = {}
        for folder in checkpoints(self.root).values():
            with suppress(InputError, OSError):
                for name, expected in read_state(folder)["files"].items():
                    entries[f"{folder.name}/{name}"] = Entry((folder / name).stat().st_size, expected)
                entries[f"{folder.name}/{STATE_JSON}"] = Entry.of(folder / STATE_JSON)
        likely = [*MODEL_FILES, SAMPLES, self._card_without_list()] if self._exported_step() >= 0 else []
        previews = [f"{PREVIEWS}/{path.name}" for path in self.root.glob(f"{PREVIEWS}/step-{'[0-9]' * 7}.png")]
        for name in filter(None, [*likely, RUN_MARKER, LOG, *previews]):
            if (self.root / name).is_file():
                is_proved = name == WEIGHTS and Entry.of(self.root / name) in entries.values()
                entries[name] = Entry.of(self.root / name, "ours" if is_proved else "presumed")
        return entries
