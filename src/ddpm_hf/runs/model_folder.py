"""A folder with a model at its top."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from ..errors import InputError, flag
from ..models.info import ModelInfo
from ..runtime.storage import checksum
from . import legacy
from .checkpoints import checkpoints, newest_whole
from .names import CARD_BESIDE_README, INDEX, README, RUN_MARKER, SAMPLES, STATE_JSON, UNET_CONFIG, WEIGHTS
from .output_folder import OutputFolder

_CARD_NAMES = re.compile(r"README\.md|model_card(-\d+)?\.md")


class ModelFolder(OutputFolder):
    def __init__(self, root: str | os.PathLike) -> None:
        super().__init__(root, "model")

    def __enter__(self) -> Self:
        for folder in (self.root.resolve(), *self.root.resolve().parents):
            if (folder / STATE_JSON).exists():
                raise InputError(f"{folder} is a checkpoint, which changing would ruin; write to another folder")
        super().__enter__()
        try:
            if not self.file_list.path.exists():
                self.file_list.adopt(legacy.model_entries(self.root))
        except BaseException:
            self.__exit__()
            raise
        return self

    @property
    def holds_a_run(self) -> bool:
        return self.exists(RUN_MARKER) or bool(checkpoints(self.root))

    @property
    def model_location(self) -> Path:
        """The top, where every checkpoint is mirrored. Releases that kept no list left it behind, or empty."""
        is_mirrored = self.exists(INDEX) and self.file_list.path.exists() and self.standing(INDEX) != "presumed"
        if is_mirrored or not self.exists(RUN_MARKER):
            return self.root
        return newest_whole(self.root, after=legacy.current_step(self.root)) or self.root

    @property
    def card_name(self) -> str | None:
        """Which file is the model's card, however it has been edited. A README that was there first is not."""
        listed = [name for name in self.listed() if _CARD_NAMES.fullmatch(name) and (self.root / name).is_file()]
        if listed or INDEX in self.file_list.entries:
            return listed[-1] if listed else None
        return legacy.card_name(self.root)

    def read_info(self) -> ModelInfo:
        """Return what the model at the top records; an empty record if there is no model."""
        path = self.root / UNET_CONFIG
        return ModelInfo.from_config(json.loads(path.read_bytes())) if path.is_file() else ModelInfo()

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
                f"or replace that model "
                f"with {flag('overwrite_output_dir', True)}"
            )
        return is_same
