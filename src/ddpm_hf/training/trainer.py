"""The training loop, with its checkpoints, previews and export."""

import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from ..config.resolving import stored_settings
from ..errors import InputError, RunError, UnsavedError, flag
from ..hub.export import Origin
from ..hub.upload import check_pushable, failed_push, push_to
from ..models.info import update_training
from ..models.verdict import unchecked_error, uncleared_sources
from ..runs.names import SAMPLES, STATE_TENSORS, WEIGHTS, model_files
from ..runtime.exits import Extras, Interrupted, StopRequest, how_to_resume
from .callbacks import CallbackList, FileLog, Progress, Tracker, TrainCallback, TrainState
from .checkpoints import CheckpointWriter, checkpoint_megabytes, host_copy
from .run import Run, TrainResult
from .step import Stepper
from .task import Task

logger = logging.getLogger(__name__)

# Enough for fp16's loss scale to halve its way down to one that works.
MAX_BAD_STREAK = 20
MAX_BAD_AT_THE_END = 3
# Processes synchronise their clocks and their wish to stop about this often, since each time the host waits.
SYNC_SECONDS = 0.5
CHECKPOINT_SECONDS = 600
TIMED_CHECKPOINTS_KEPT = 3
FIRST_PREVIEW_SECONDS = 60
PREVIEW_SHARE = 0.02  # of the run's time


class Trainer:
    """Trains a `task` to the end of its run. Every process takes the steps, and the first does all the rest."""

    def __init__(self, run: Run, task: Task, callbacks: Sequence[TrainCallback]) -> None:
        self.run = run
        self.task = task
        self.config = config = run.config
        self.processes = run.processes
        self.folder = run.folder
        self.extras = Extras()
        position = [run.resumed[name] for name in ("step", "seen", "seconds") if run.resumed]
        self.state = TrainState(task.pipeline, config, run.folder.root, *position)
        self.tracker = Tracker(run.accelerator, config, run.folder, self.extras)
        self.progress = Progress()
        self.callbacks = CallbackList([FileLog(run.folder, self.extras), self.tracker, self.progress], callbacks)
        # A caller's callbacks see each checkpoint at its own step, and can stop the run at any step.
        self.is_watched = bool(callbacks)
        self.writer = CheckpointWriter(run.folder, run.repository, config.hub_model_id)
        self.saved_step = -1
        self.previewed_step = -1
        self.scores: dict[str, float] = {}  # of that step
        self.checkpoint_due = self.state.seconds + CHECKPOINT_SECONDS
        self.preview_due = self.state.seconds + FIRST_PREVIEW_SECONDS
        self.unlogged: list[dict[str, Tensor | float]] = []  # the steps since the last line of the log
        self.logged_seconds = self.state.seconds

    def train(self) -> TrainResult:
        """Take the steps that are left, export the model, and push it if that was asked for."""
        state = self.state
        self.folder.protect(self.task.input_files())
        is_finished = self.processes.on_main(self._is_finished)
        if is_finished:
            logger.info("This run finished at step %d, so nothing changes; to go on, give a longer length", state.step)
        else:
            with ExitStack() as cleanup:
                for close in (self.tracker.close, self.progress.close, self.writer.wait):
                    cleanup.callback(close)
                self._prepare()
                with self._saving_on_exit() as stop:
                    self._loop(stop)
                if self.processes.is_main:
                    self._finish()
        # The other processes wait here, so that the model exists when they return.
        held_out_loss, repo_id = self.processes.on_main(self._publish)
        return TrainResult(self.folder.root, state.step, state.seconds, held_out_loss, repo_id, is_finished)

    # The loop

    def _loop(self, stop: StopRequest) -> None:
        """Take steps until the run is over or is asked to stop."""
        state, config = self.state, self.config
        clock_start = time.perf_counter() - state.seconds
        # These three are the same in every process.
        seconds, signal_number, should_stop = self.processes.largest(state.seconds, 0, state.should_stop)
        next_sync = 0
        while not (signal_number or should_stop) and (progress := config.progress(state.step, seconds)) < 1:
            self.unlogged.append(self.stepper.step(state.step + 1, state.images_seen, progress))
            state.step += 1
            state.images_seen += config.pictures_per_step
            self.stepper.is_between_steps = True
            state.seconds = time.perf_counter() - clock_start
            state.interrupted = bool(stop.signal_number)
            if state.step % config.logging_steps == 0:
                self._log_steps()
                self._check_streak(MAX_BAD_STREAK)
            if self.processes.is_main:
                self._after_step()
            if state.step >= next_sync or state.step == config.max_train_steps:
                own = state.seconds, stop.signal_number, state.should_stop
                seconds, signal_number, should_stop = self.processes.largest(*own)
                if self.processes.count > 1 and not self.is_watched:
                    next_sync = state.step + int(SYNC_SECONDS * state.step / seconds)
        state.seconds = seconds
        state.interrupted = bool(signal_number)
        if self.unlogged:
            self._log_steps()
        # A run that ends here must have taken a good step, or it might replace a model with nothing.
        self._check_streak(max(1, min(state.step, MAX_BAD_STREAK if state.progress < 1 else MAX_BAD_AT_THE_END)))

    @contextmanager
    def _saving_on_exit(self) -> Iterator[StopRequest]:
        """Begin the run, and save it on every way out: at its end, on a signal, or on an error."""
        state = self.state
        first_step = state.step
        with StopRequest() as stop:
            try:
                if self.processes.is_main:
                    self._begin()
                yield stop
                if self.processes.is_main and not state.interrupted:
                    self.task.finish(state)
            except UnsavedError:
                raise
            except BaseException:
                state.interrupted = True
                if self.processes.is_main and state.step > first_step and self.stepper.is_between_steps:
                    with self.extras.attempt("save after the error"):
                        self._stop()
                        logger.warning("Saved at step %d; %s", state.step, how_to_resume())
                raise
            if self.processes.is_main:
                self._stop()
            # All wait for the save, since a launcher kills the rest when one process exits.
            if signal_number := int(self.processes.largest(stop.signal_number)[0]):
                raise Interrupted(f"stopped and saved at step {state.step}; {how_to_resume()}", signal_number)

    def _begin(self) -> None:
        free = shutil.disk_usage(self.folder.root).free // 10**6
        size = checkpoint_megabytes(self.state, self.task.further_networks)
        kept = self._checkpoint_limit or "all"
        shared = "beside two copies of the autoencoder in all, " * self.task.pipeline.is_latent
        logger.info(f"Disk: checkpoints grow to about {size:,} MB, {shared}and {kept} are kept. Free: {free:,} MB")
        self.callbacks.emit("on_train_begin", self.state)
        self._log(self.task.after_step(self.state))  # a signal or an error may have cut this step's turn off
        if self.state.step == 0:
            self._validate()

    def _after_step(self) -> None:
        state, task = self.state, self.task
        self._log(task.after_step(state))
        self.callbacks.emit("on_step_end", state)
        self._report_checkpoint(block=False)
        every = self.config.checkpointing_steps
        saves = state.step % every == 0 if every else state.seconds >= self.checkpoint_due
        previews = self._ends(task.preview_every) if task.preview_every else state.seconds >= self.preview_due
        exports = self._ends(task.export_every)
        # While steps are failing, a new checkpoint would only push out a better one. Asking waits for the device.
        if not (saves or previews or exports) or state.is_ending or self.stepper.updater.bad_streak > 0:
            return
        if exports:
            task.check(state)
        if saves or (exports and self.folder.awaits_takeover):
            self.save_checkpoint(block=self.is_watched or exports)
        if previews or exports:
            self.preview()
        if exports:
            self._report_checkpoint(block=True)
            self.export(state.preview, finished=False)
            if self.run.repository:
                with self.extras.attempt("push during the run"):
                    push_to(self.run.repository, self.folder.root)

    def _ends(self, span: int | None) -> bool:
        """Tell whether this step completes a multiple of `span` pictures."""
        seen = self.state.images_seen
        return span is not None and seen // span > (seen - self.config.pictures_per_step) // span

    def _stop(self) -> None:
        self.save_checkpoint(block=True)
        self.callbacks.emit("on_stop", self.state)

    def _finish(self) -> None:
        self.preview()
        self.export(self.state.preview, finished=True)  # before refining, which may take minutes and be interrupted
        is_refined = False
        with self.extras.attempt("fit the fast sampler"):
            is_refined = self.task.refine(self.state.seconds)
        if is_refined:
            self.export(None, finished=True)
        self.callbacks.emit("on_train_end", self.state)

    # Logs

    def _log(self, values: dict[str, float]) -> None:
        if values and self.processes.is_main:
            self.state.logs = values
            self.callbacks.emit("on_log", self.state)

    def _log_steps(self) -> None:
        """Log the means over the steps since the last line. This is where the host waits for the device."""
        state, steps = self.state, self.unlogged
        rows = [torch.stack([torch.as_tensor(step["loss"]), torch.as_tensor(step["grad_norm"])]) for step in steps]
        measured = self.processes.mean(torch.stack(rows)).cpu()
        is_finite = measured.isfinite().all(1)
        loss, grad_norm = measured[is_finite].mean(0).tolist()
        pictures = len(steps) * self.config.pictures_per_step
        values = {
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": float(steps[-1]["lr"]),
            "ema_decay": float(steps[-1]["ema_decay"]),
            "skipped_steps": int((~is_finite).sum()),
            "seconds": state.seconds,
            "images_per_second": pictures / max(state.seconds - self.logged_seconds, 1e-9),
        }
        if self.task.epoch_size:
            values["epoch"] = state.images_seen / self.task.epoch_size
        self.unlogged = []
        self.logged_seconds = state.seconds
        self._log(values)

    def _check_streak(self, limit: int) -> None:
        if (streak := int(self.stepper.updater.bad_streak)) >= limit:
            raise UnsavedError(
                f"the loss or its gradient was not finite (NaN or inf) in the {streak} steps up to {self.state.step}; "
                f"none of them reached the weights. Lower {flag('learning_rate')}, or use "
                f"{flag('mixed_precision', 'no')}, and resume"
            )

    # Checkpoints, previews and export

    @property
    def _checkpoint_limit(self) -> int | None:
        default = None if self.config.checkpointing_steps else TIMED_CHECKPOINTS_KEPT
        return self.config.checkpoints_total_limit or default

    def save_checkpoint(self, block: bool) -> None:
        """Write a checkpoint of this step, once. Unless it is to `block`, that goes on in the background."""
        state, task, failure = self.state, self.task, None
        if self.saved_step != state.step:
            self._report_checkpoint(block=True)
            task.record_progress(state)
            of_callbacks, failure = self.callbacks.state_dict(state.step)
            tensors = self.stepper.updater.state_dict() | task.state_dict() | of_callbacks
            position = {"step": state.step, "seen": state.images_seen, "seconds": state.seconds}
            about = position | {"settings": stored_settings(state.settings), "data": task.identity()}
            self.writer.save(task.pipeline, task.exported(), tensors, about, self._checkpoint_limit)
            self.saved_step = state.step
            self.checkpoint_due = state.seconds + CHECKPOINT_SECONDS
        self._report_checkpoint(block or failure is not None)
        if failure:
            raise failure

    def _report_checkpoint(self, block: bool) -> None:
        if written := self.writer.wait(block):
            self.state.checkpoint = written
            self.callbacks.emit("on_checkpoint", self.state)

    def preview(self) -> None:
        """Draw samples of this step's model and validate it, once."""
        state = self.state
        if self.previewed_step == state.step:
            return
        self.previewed_step = state.step
        began = time.monotonic()
        state.preview = None
        with self.extras.attempt("draw a preview"):
            state.preview = self.task.preview()
        if state.preview:
            self.callbacks.emit("on_preview", state)
        self._validate()
        affordable = (time.monotonic() - began) / PREVIEW_SHARE
        self.preview_due = state.seconds + max(FIRST_PREVIEW_SECONDS, affordable, state.seconds * PREVIEW_SHARE)

    def _validate(self) -> None:
        self.scores = {}
        with self.extras.attempt("measure the held-out loss"):
            self.scores = self.task.validate(self.task.pipeline)
        self._log(self.scores)

    def export(self, preview: Image.Image | None, finished: bool) -> None:
        """Put the model at the top of the folder, with its card and its samples."""
        task = self.task
        task.record_progress(self.state)
        pipeline = task.exported().to(task.device)
        samples = task.card_grid(preview)
        scores = self.scores if pipeline is task.pipeline else task.validate(pipeline)
        update_training(pipeline.unet, finished=finished, **scores)

        def save(staging: Path) -> None:
            host_copy(pipeline).save_pretrained(staging)
            if samples:
                samples.save(staging / SAMPLES)

        self.writer.export(save)

    # Before and after

    def _is_finished(self) -> bool:
        """Tell whether no step is left, and the last export was made."""
        folder, checkpoint, step = self.folder, self.run.checkpoint, self.state.step
        if checkpoint is None or self.state.progress < 1 or not folder.ends_with(checkpoint, step):
            return False
        if self.config.allow_copies != self.run.resumed["settings"]["allow_copies"]:  # another state may be exported
            return False
        training = folder.read_info().history
        is_last_state = training.steps == step and folder.has_weights_of(checkpoint)
        is_chosen_state = training.run_steps == step and folder.exists(WEIGHTS)
        # Release 0.1.0 drew samples only for its last export.
        is_exported = folder.exists(SAMPLES) if training.finished is None else training.finished
        return (is_last_state or is_chosen_state) and is_exported

    def _prepare(self) -> None:
        """Build the optimizer, make the last checks, take the folder over, and load the checkpoint."""
        run = self.run
        if any(identity != self.task.identity() for identity in self.processes.gather([self.task.identity()])):
            raise InputError("the processes have read different data; give every machine the same")
        self.stepper = Stepper(self.task, run)
        tensors = load_file(run.checkpoint / STATE_TENSORS) if run.checkpoint else {}
        self.processes.wait()  # all have read the checkpoint before its folder changes
        self.processes.on_main(self._claim)
        if tensors:
            self.stepper.updater.load_state_dict(tensors)
        if tensors and self.processes.is_main:
            self.task.load_state_dict(tensors)
            self.callbacks.load_state_dict(tensors)

    def _claim(self) -> None:
        folder, repository, task, step = self.folder, self.run.repository, self.task, self.state.step
        files = model_files(task.pipeline.is_latent, task.makes_guide, task.pipeline.clusters is not None)
        folder.check_room(files, step, self.config.max_train_steps)
        if repository and not repository.allows_copies:
            for source in uncleared_sources(task.pipeline):
                if task.source is None or source.digest != task.source.digest:  # this run's checks will not clear it
                    raise unchecked_error(source)
        if repository:
            check_pushable(repository, task.pipeline, Origin.of(str(folder.root)) if folder.continues else None)
        flags = {name: value for name, value in stored_settings(self.config).items() if name != "logging_dir"}
        folder.begin(self.run.checkpoint, step, {"command": self.config.command, **flags})
        self.saved_step = step if folder.has_checkpoint(step) else -1

    def _publish(self) -> tuple[float | None, str | None]:
        """Push the model if that was asked for. Returns its held-out loss, and where it was pushed."""
        repository, root = self.run.repository, self.folder.root
        held_out_loss = self.folder.read_info().history.held_out_loss
        try:
            return held_out_loss, push_to(repository, root) if repository else None
        except InputError as error:
            assert repository
            raise RunError(f"{failed_push(repository, root)}: {error}") from error
