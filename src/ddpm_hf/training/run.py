"""`open_run`: what every run needs before it has a model. That is its Accelerator, its folder and its checkpoint."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from accelerate import Accelerator

from ..config.resolving import report_changes, with_checkpoint, with_recipe
from ..config.training import DistillConfig, RunConfig
from ..errors import InputError, flag
from ..hub.card import LICENCE_KEYS
from ..hub.upload import Repository, find_token
from ..models.info import update_training
from ..pipeline.loading import load_pipeline
from ..pipeline.pipeline import DDPMPipeline
from ..runs.names import STATE_JSON
from ..runs.run_folder import RunFolder, read_run_state
from ..runtime.exits import forgiving_output
from ..runtime.graphs import release_graphs
from ..runtime.processes import Processes, start_processes
from ..runtime.progress import clock, html_table, showing_messages
from .launch import check_launch, check_tracker, choose_precision, own_accelerator, with_accelerator_flags


@dataclass(frozen=True)
class TrainResult:
    """What a run came to.

    Attributes:
        output_dir: The folder of the model.
        steps: Optimizer steps taken, resumes included.
        seconds: Time spent training, resumes included.
        held_out_loss: L_simple of the exported model on held-out pictures, if there are any.
        repo_id: Where the model was pushed, if it was.
        already_finished: Whether no step was left, so that nothing in the folder has changed.
    """

    output_dir: Path
    steps: int
    seconds: float
    held_out_loss: float | None
    repo_id: str | None
    already_finished: bool = False

    @cached_property
    def pipeline(self) -> DDPMPipeline:
        """The exported model, loaded on first use."""
        return load_pipeline(self.output_dir)

    def _repr_html_(self) -> str:
        cells = {
            "Model": str(self.output_dir),
            "Steps": f"{self.steps:,}",
            "Time": clock(self.seconds),
            "Held-out loss": self.held_out_loss and f"{self.held_out_loss:.4f}",
            "Pushed to": self.repo_id,
        }
        return html_table(zip(*((name, value) for name, value in cells.items() if value)))


@dataclass
class Run[Config: RunConfig]:
    """One call of `train` or `distill`. Only the first process writes to `folder`, and only it has a `repository`."""

    config: Config
    given: Config  # as the caller wrote it
    accelerator: Accelerator
    processes: Processes
    folder: RunFolder
    repository: Repository | None
    checkpoint: Path | None = None
    resumed: dict[str, Any] = field(default_factory=dict)  # that checkpoint's position, settings and data

    @property
    def has_steps_left(self) -> bool:
        return not self.resumed or self.config.progress(self.resumed["step"], self.resumed["seconds"]) < 1

    def apply_recipe(self, recipe: dict[str, Any]) -> None:
        """Decide every flag that is still open."""
        self.config = with_recipe(self.config, recipe)
        if self.resumed:
            self.config = report_changes(self.config, self.resumed)

    def record_settings(self, pipeline: DDPMPipeline) -> None:
        """Note in the model how it is being trained."""
        config, device = self.config, self.processes.device
        hardware = f"{torch.get_num_threads()}-thread CPU" if device.type == "cpu" else device.type
        if device.type == "cuda":
            hardware = torch.cuda.get_device_name(device)
        update_training(
            pipeline.unet,
            batch_size=config.pictures_per_step,
            ema=config.use_ema,
            hardware=hardware if config.processes == 1 else f"{config.processes} x {hardware}",
            optimizer=config.optimizer,
            learning_rate=config.learning_rate,
            precision=config.precision,
            run_name=config.run_name,
        )
        if config.license and config.license != pipeline.info.history.license:
            update_training(pipeline.unet, **dict.fromkeys(LICENCE_KEYS) | {"license": config.license})


def run_id(*start: Any) -> str:
    """Name a run by what it starts from, so that the same command on the same inputs repeats the name."""
    return xxhash.xxh3_64_hexdigest(json.dumps(start).encode())


@contextmanager
def open_run[Config: RunConfig](
    config: Config, accelerator: Accelerator | None, teacher: str | None = None
) -> Iterator[Run[Config]]:
    """Start the processes, lock the folder and find the checkpoint. A distillation names its `teacher`."""
    base = getattr(config, "pretrained_model_name_or_path", teacher)
    check_launch(accelerator)
    given = config
    config = with_accelerator_flags(config, accelerator)
    processes = start_processes(config)
    folder = RunFolder(config.output_dir)
    with ExitStack() as cleanup:
        cleanup.enter_context(forgiving_output())
        cleanup.enter_context(showing_messages(processes.is_main))
        cleanup.callback(release_graphs)  # a notebook's next cell may need their memory

        def claim() -> tuple[Path | None, dict[str, Any]]:
            cleanup.enter_context(folder)
            checkpoint = folder.find_checkpoint(config.resume_from_checkpoint, config.overwrite_output_dir, base)
            return checkpoint, read_run_state(checkpoint) if checkpoint else {}

        checkpoint, resumed = processes.on_main(claim)
        if checkpoint:
            _check_same_command(config, resumed)
            checkpoint = _share_checkpoint(checkpoint, resumed, processes, cleanup)
        config = with_checkpoint(config, resumed.get("settings", {}), processes.count)
        check_tracker(config)
        start_processes(config)  # for the threads of a resumed run
        logging_dir = os.path.relpath(os.path.join(config.output_dir, config.logging_dir), config.output_dir)
        config = replace(config, logging_dir=logging_dir, precision=choose_precision(config, processes.device))
        accelerator = accelerator or cleanup.enter_context(own_accelerator(config))
        yield Run(config, given, accelerator, processes, folder, _repository(config, processes), checkpoint, resumed)


def _check_same_command(config: RunConfig, resumed: dict[str, Any]) -> None:
    was_distilling = "teacher" in resumed["data"]
    if was_distilling and not isinstance(config, DistillConfig):
        raise InputError("cannot resume: the checkpoint is of a distillation, which only distill continues")
    if isinstance(config, DistillConfig) and not was_distilling:
        raise InputError(f"cannot resume: the checkpoint is not of a distillation; choose another {flag('output_dir')}")


def _share_checkpoint(checkpoint: Path, resumed: dict[str, Any], processes: Processes, cleanup: ExitStack) -> Path:
    """Return the checkpoint, or a temporary copy of it on a machine that does not see the first one's disk."""
    state = checkpoint / STATE_JSON
    expected = processes.on_main(state.read_bytes)
    is_missing = not state.is_file() or state.read_bytes() != expected
    if not processes.largest(is_missing)[0]:
        return checkpoint
    local = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) if is_missing else checkpoint
    for name in (*resumed["files"], STATE_JSON):
        content = processes.on_main((checkpoint / name).read_bytes)
        if is_missing:
            (local / name).parent.mkdir(exist_ok=True)
            (local / name).write_bytes(content)
    return local


def _repository(config: RunConfig, processes: Processes) -> Repository | None:
    """Return where to push. Only the token is checked: nothing is created until the data is known to be good."""
    if not config.push_to_hub:
        return None
    processes.on_main(lambda: bool(find_token(config.hub_token)))  # so that all processes stop if there is none
    if not processes.is_main:
        return None
    name = config.hub_model_id or Path(config.output_dir).resolve().name
    return Repository(name, config.hub_private_repo, config.hub_token, config.hub_overwrite, config.allow_copies)
