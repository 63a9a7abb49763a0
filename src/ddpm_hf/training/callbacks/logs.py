"""A run's records: the JSON-lines log, the preview files and the tracker. None of them can end a run."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from ...errors import InputError, flag
from ...runs.names import TRACKER_PROJECT
from ...runs.run_folder import RunFolder
from ...runtime.exits import Extras
from ..state import TrainState
from .base import TrainCallback

# The trackers that take pictures, and what each must be told of their layout.
_IMAGE_OPTIONS = {"tensorboard": {"dataformats": "NHWC"}, "wandb": {}}


class FileLog(TrainCallback):
    def __init__(self, folder: RunFolder, extras: Extras) -> None:
        self.folder = folder
        self.extras = extras

    def on_log(self, state: TrainState) -> None:
        values = {name: value if math.isfinite(value) else None for name, value in state.logs.items()}
        with self.extras.attempt("write the log", OSError):
            if self.folder.log:
                self.folder.log.append(state.step, values)

    def on_preview(self, state: TrainState) -> None:
        with self.extras.attempt("save a preview", OSError):
            if state.preview:
                self.folder.save_preview(state.step, state.preview)


def check_tracker(name: str | None) -> None:
    if name and name not in map(str, get_available_trackers()):
        raise InputError(
            f"{flag('logger', name)} is not installed, or is no tracker of Accelerate's: pip install {name}"
        )


class Tracker(TrainCallback):
    """One of Accelerate's trackers, if the settings name one."""

    def __init__(self, folder: RunFolder, extras: Extras) -> None:
        self.folder = folder
        self.extras = extras
        self.tracker: Any = None

    def on_train_begin(self, state: TrainState) -> None:
        if not state.settings.logger:
            return
        self.logging_dir = self.folder.root / state.settings.logging_dir
        with self.extras.attempt("start the tracker"):
            kind = LOGGER_TYPE_TO_CLASS[state.settings.logger]
            place = [str(self.logging_dir)] if kind.requires_logging_directory else []
            self.tracker = kind(TRACKER_PROJECT, *place)
            self.tracker.start()
            self.tracker.store_init_configuration({name: str(value) for name, value in asdict(state.settings).items()})

    def on_log(self, state: TrainState) -> None:
        if self.tracker:
            finite = {name: value for name, value in state.logs.items() if math.isfinite(value)}
            with self.extras.attempt("write to the tracker"):
                self.tracker.log(finite, step=state.step)

    def on_preview(self, state: TrainState) -> None:
        if self.tracker and self.tracker.name in _IMAGE_OPTIONS and state.preview:
            images = {"samples": np.array(state.preview.convert("RGB"))[None]}
            with self.extras.attempt("write to the tracker"):
                self.tracker.log_images(images, step=state.step, **_IMAGE_OPTIONS[self.tracker.name])

    def close(self) -> None:
        if self.tracker:
            with self.extras.attempt("close the tracker"):
                self.tracker.finish()
                self.folder.claim_tracker_files(self.logging_dir / TRACKER_PROJECT)
