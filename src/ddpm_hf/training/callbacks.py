"""Callbacks, which watch a run: the hooks that users subclass, and our own log, tracker and progress bar."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import safetensors.torch
import torch
from accelerate import Accelerator
from PIL import Image
from torch import Tensor

from ..config.resolving import stored_settings
from ..config.training import RunConfig
from ..errors import InputError, RunError, first_line
from ..pipeline.pipeline import DDPMPipeline
from ..runs.run_folder import RunFolder
from ..runtime.exits import Extras
from ..runtime.progress import clock, is_in_notebook, progress_bar

logger = logging.getLogger(__name__)

CALLBACK_PREFIX = "callbacks/"


@dataclass
class TrainState:
    """Where a run stands. Callbacks may set `should_stop`, and should only read the rest.

    Attributes:
        pipeline: The model with its averaged weights, ready to sample.
        settings: Every choice of the run, under the names of the config.
        output_dir: The run's folder.
        step: Optimizer steps taken, resumes included.
        images_seen: Pictures drawn for those steps, over all processes.
        seconds: Time spent training, resumes included.
        logs: The newest line of the log, such as `loss` and `lr`, or `held_out_loss`.
        preview: The newest grid of samples.
        checkpoint: The newest checkpoint that this call has written.
        should_stop: Set it to end the run after this step. The run is saved and exported, and can be resumed.
        interrupted: Whether a signal or an error is ending the run.
    """

    pipeline: DDPMPipeline
    settings: RunConfig
    output_dir: Path
    step: int = 0
    images_seen: int = 0
    seconds: float = 0.0
    logs: dict[str, float] = field(default_factory=dict)
    preview: Image.Image | None = None
    checkpoint: Path | None = None
    should_stop: bool = False
    interrupted: bool = False

    @property
    def progress(self) -> float:
        """The share of the run's steps or minutes that is spent."""
        return self.settings.progress(self.step, self.seconds)

    @property
    def is_ending(self) -> bool:
        """Whether this step is the last."""
        return self.should_stop or self.interrupted or self.progress >= 1


class TrainCallback:
    """Subclass this, and override any hooks. Each gets the run's `TrainState`.

    Callbacks run in the first process only. An error in one saves the run and ends it.
    """

    def on_train_begin(self, state: TrainState) -> None:
        """Called before the first step of this call. On a resume, `state.step` is not 0."""

    def on_step_end(self, state: TrainState) -> None:
        """Called after each optimizer step. Set `state.should_stop` to make it the last."""

    def on_log(self, state: TrainState) -> None:
        """Called when `state.logs` is a new line of the log."""

    def on_preview(self, state: TrainState) -> None:
        """Called when `state.preview` is a new grid of samples."""

    def on_checkpoint(self, state: TrainState) -> None:
        """Called when `state.checkpoint` is a new checkpoint, whole and on disk."""

    def on_stop(self, state: TrainState) -> None:
        """Called after the last step, whether the run is finished or `state.interrupted`."""

    def on_train_end(self, state: TrainState) -> None:
        """Called when the run is finished, and its model is in `state.output_dir`."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return tensors to keep in each checkpoint."""
        return {}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Take back what `state_dict` gave. On a resume, this comes before `on_train_begin`."""


def tensors_under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


class CallbackList:
    """Our own callbacks and then a caller's, whose state is stored under their class and their order within it."""

    def __init__(self, own: Sequence[TrainCallback], given: Sequence[TrainCallback]) -> None:
        self.callbacks = [*own, *given]
        self.by_key = {}
        counts: Counter[str] = Counter(["CopyGuard", "GuideKeeper"])  # a task stores its state under these
        for callback in given:
            if not isinstance(callback, TrainCallback):
                raise InputError(f"callbacks must be instances of ddpm_hf.TrainCallback; got {callback!r}")
            kind = type(callback).__name__
            self.by_key[f"{CALLBACK_PREFIX}{kind}.{counts[kind]}/"] = callback
            counts[kind] += 1

    def emit(self, hook: str, state: TrainState) -> None:
        for callback in self.callbacks:
            was_asked = state.should_stop
            getattr(callback, hook)(state)
            state.should_stop = was_asked or bool(state.should_stop)  # one cannot take back another's request

    def state_dict(self, step: int) -> tuple[dict[str, Tensor], RunError | None]:
        """Return copies of their tensors on the host, and the error of any callback whose state is left out."""
        tensors: dict[str, Tensor] = {}
        failure = None
        for key, callback in self.by_key.items():
            try:
                state = {key + name: torch.as_tensor(value) for name, value in callback.state_dict().items()}
                state = {name: value.detach().to("cpu", copy=True).contiguous() for name, value in state.items()}
                safetensors.torch.save(state)  # to see that it can be stored
                tensors |= state
            except Exception as error:  # raised once the weights are safe
                kind = type(callback).__name__
                failure = RunError(f"step {step} was saved without the state of {kind}: {first_line(error)}")
                failure.__cause__ = error
        return tensors, failure

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for key, callback in self.by_key.items():
            if state := tensors_under(key, tensors):
                callback.load_state_dict({name: value.clone() for name, value in state.items()})


# The trackers that take pictures, and what each must be told of their layout.
_IMAGE_OPTIONS = {"tensorboard": {"dataformats": "NHWC"}, "wandb": {}}


class FileLog(TrainCallback):
    """Writes log.jsonl and the preview files."""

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


class Tracker(TrainCallback):
    """Writes to the accelerator's trackers. If it has none, this starts and finishes the one that the config names."""

    def __init__(self, accelerator: Accelerator, config: RunConfig, folder: RunFolder, extras: Extras) -> None:
        self.accelerator = accelerator
        self.config = config
        self.folder = folder
        self.extras = extras
        self.cleanup = ExitStack()

    def on_train_begin(self, state: TrainState) -> None:
        accelerator, config = self.accelerator, self.config
        if config.logger and not accelerator.log_with:
            logging_dir = self.folder.root / config.logging_dir
            accelerator.log_with = [config.logger]
            self.cleanup.callback(setattr, accelerator.project_configuration, "logging_dir", accelerator.logging_dir)
            accelerator.project_configuration.logging_dir = str(logging_dir)
            self.cleanup.callback(self.folder.claim_tracker_files, logging_dir / config.tracker_project_name)
            self.cleanup.callback(self._finish)
        if accelerator.log_with and not accelerator.trackers:
            settings = {name: _plain(value) for name, value in stored_settings(config).items()}
            names = {"wandb": {"name": config.run_name}, "mlflow": {"run_name": config.run_name}}
            with self.extras.attempt("start the tracker"):
                accelerator.init_trackers(config.tracker_project_name, settings, names if config.run_name else {})

    def on_log(self, state: TrainState) -> None:
        finite = {name: value for name, value in state.logs.items() if math.isfinite(value)}
        with self.extras.attempt("write to the tracker"):
            self.accelerator.log(finite, step=state.step)

    def on_preview(self, state: TrainState) -> None:
        for tracker in self.accelerator.trackers:
            if tracker.name in _IMAGE_OPTIONS and state.preview:
                images = {"samples": np.array(state.preview.convert("RGB"))[None]}
                with self.extras.attempt("write to the tracker"):
                    tracker.log_images(images, step=state.step, **_IMAGE_OPTIONS[tracker.name])

    def _finish(self) -> None:
        """Finish the tracker. `end_training` would also destroy the process group, which the caller may still need."""
        trackers = self.accelerator.trackers
        self.accelerator.log_with, self.accelerator.trackers = [], []
        for tracker in trackers:
            tracker.finish()

    def close(self) -> None:
        with self.extras.attempt("close the tracker"):
            self.cleanup.close()


def _plain(value: Any) -> Any:
    """Return a setting as a number or text, which every tracker takes."""
    return value if isinstance(value, int | float | str) else str(value)


def announce(state: TrainState, message: str) -> None:
    logger.info("[%s] Step %s: %s", clock(state.seconds), f"{state.step:,}", message)


class Progress(TrainCallback):
    """Tells the user how the run is going."""

    def __init__(self) -> None:
        self.bar = None
        self.display_id = uuid4().hex  # of the preview in a notebook
        self.has_displayed = False

    def on_train_begin(self, state: TrainState) -> None:
        total = state.settings.max_train_steps or state.step + 1
        self.bar = progress_bar("Training", total, initial=state.step, unit="step", smoothing=0.1)

    def on_step_end(self, state: TrainState) -> None:
        if self.bar is not None:
            if state.settings.max_train_minutes:
                self.bar.total = max(state.step, round(state.step / state.progress))
            self.bar.update()

    def on_log(self, state: TrainState) -> None:
        if "loss" in state.logs and self.bar is not None:
            self.bar.set_postfix(loss=f"{state.logs['loss']:.4f}", refresh=False)
        if "held_out_loss" in state.logs:
            announce(state, f"held-out loss {state.logs['held_out_loss']:.4f}")

    def on_preview(self, state: TrainState) -> None:
        if is_in_notebook():
            from IPython.display import display

            display(state.preview, display_id=self.display_id, update=self.has_displayed)
            self.has_displayed = True
        else:
            announce(state, f"new preview in {state.output_dir / 'previews'}")

    def on_checkpoint(self, state: TrainState) -> None:
        announce(state, f"saved {state.checkpoint}")

    def on_stop(self, state: TrainState) -> None:
        self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
