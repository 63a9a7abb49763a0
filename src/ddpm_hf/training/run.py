"""A run of any task: check everything, claim the folder, train, export and push."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic

from accelerate.utils import parse_flag_from_env
from safetensors.torch import load_file

from ..errors import InputError, RunError, flag
from ..hub.card import SavedModel
from ..hub.origin import Origin
from ..hub.repository import Repository, find_token
from ..hub.upload import check_pushable, failed_push, push_to
from ..models.verdict import unchecked_error, uncleared_sources, verdict_of
from ..runs.names import STATE_TENSORS, WEIGHTS, model_files
from ..runs.run_folder import RunFolder, read_run_state
from ..runtime.exits import forgiving_output
from ..runtime.processes import Processes, start_processes
from .callbacks.base import TrainCallback
from .callbacks.checkpoints import Checkpoints
from .callbacks.export import Export
from .callbacks.logs import FileLog, Tracker, check_tracker
from .callbacks.previews import Previews
from .callbacks.progress import Progress
from .callbacks.writer import CheckpointWriter
from .config import RunConfig
from .settings import Config, RunSettings, fill_in, has_length
from .state import TrainState
from .step import Stepper
from .tasks.base import Task
from .trainer import Trainer

logger = logging.getLogger(__name__)

_SHARDING = {
    "FSDP": "ACCELERATE_USE_FSDP",
    "DeepSpeed": "ACCELERATE_USE_DEEPSPEED",
    "Megatron-LM": "ACCELERATE_USE_MEGATRON_LM",
}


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


@dataclass(frozen=True)
class Start(Generic[Config]):
    """What a task is set up from."""

    config: Config  # with all that was left out filled in
    processes: Processes
    is_length_given: bool  # by this call, and not by the run's earlier settings
    checkpoint: Path | None = None
    earlier: dict[str, Any] = field(default_factory=dict)  # that checkpoint's state


def run_task(
    config: Config,
    kind: type[RunSettings],
    set_up: Callable[[Start[Config]], Task],
    source_model: str | os.PathLike | None,
    callbacks: Sequence[TrainCallback],
) -> TrainResult:
    """`set_up` makes the task, with settings of this `kind`. `source_model` is any model that it starts from."""
    _check_launch(callbacks)
    processes = start_processes(config)
    folder = RunFolder(config.output_dir)
    is_batch_chosen = config.train_batch_size is not None
    is_length_given = has_length(config)
    with ExitStack() as cleanup:
        cleanup.enter_context(forgiving_output())

        def claim() -> tuple[Path | None, dict[str, Any]]:
            cleanup.enter_context(folder)
            checkpoint = folder.find_checkpoint(
                config.resume_from_checkpoint, config.overwrite_output_dir, source_model
            )
            return checkpoint, read_run_state(checkpoint) if checkpoint else {}

        checkpoint, earlier = processes.on_main(claim)
        config = fill_in(config, kind, earlier.get("settings", {}), processes.count)
        start_processes(config)  # for the threads of a resumed run
        check_tracker(config.logger)
        repository = _repository(config, processes)
        task = set_up(Start(config, processes, is_length_given, checkpoint, earlier))
        folder.protect(task.input_files())
        position = [earlier[name] for name in ("step", "seen", "seconds") if earlier]
        state = TrainState(task.pipeline, task.settings, folder.root, *position)

        is_finished = checkpoint is not None and processes.on_main(
            partial(_is_finished, folder, checkpoint, earlier, state)
        )
        if is_finished:
            logger.info("This run finished at step %d, so nothing changes; to go on, give a longer length", state.step)
        else:
            trainer = Trainer(Stepper(task, processes, is_batch_chosen), state, agrees_every_step=bool(callbacks))
            tensors = load_file(checkpoint / STATE_TENSORS) if checkpoint else {}
            processes.wait()  # all have read the checkpoint before its folder changes
            processes.on_main(partial(_begin, folder, checkpoint, task, state, config.command, repository))
            if processes.is_main:
                trainer.callbacks = [*_own_callbacks(trainer, folder, repository, bool(callbacks), cleanup), *callbacks]
            if tensors:
                trainer.load_state_dict(tensors)
                tensors.clear()  # a mapped file cannot be pruned on Windows
            trainer.run()
        # The other processes wait here, so that the model exists when they return.
        held_out_loss, repo_id = processes.on_main(lambda: _publish(repository, folder))
    return TrainResult(folder.root, state.step, state.seconds, held_out_loss, repo_id, is_finished)


def _check_launch(callbacks: Sequence[TrainCallback]) -> None:
    for callback in callbacks:
        if not isinstance(callback, TrainCallback):
            raise InputError(f"callbacks must be instances of ddpm_hf.TrainCallback; got {callback!r}")
    for name, variable in _SHARDING.items():
        if parse_flag_from_env(variable):
            raise InputError(f"{name} shards the model; launch with plain data parallelism")
    if os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") != "1":
        raise InputError(
            f"give {flag('gradient_accumulation_steps')} to the script, not to `accelerate launch` or its config"
        )


def _repository(config: RunConfig, processes: Processes) -> Repository | None:
    """For the first process. Only the token is checked: nothing is created until the data is known to be good."""
    if not config.push_to_hub:
        return None
    processes.on_main(lambda: bool(find_token(config.hub_token)))  # so that all processes stop if there is none
    if not processes.is_main:
        return None
    name = config.hub_model_id or Path(config.output_dir).resolve().name
    return Repository(
        name, bool(config.hub_private_repo), config.hub_token, config.hub_overwrite, bool(config.allow_copies)
    )


def _is_finished(folder: RunFolder, checkpoint: Path, earlier: dict[str, Any], state: TrainState) -> bool:
    """No step is left, and the last export was made. Earlier releases did not record that, but drew its samples."""
    if state.progress < 1 or not folder.ends_with(checkpoint, state.step):
        return False
    if state.settings.allow_copies != earlier["settings"]["allow_copies"]:  # another state may be exported now
        return False
    model = SavedModel.read(folder.root)
    is_last_state = model.training.get("steps") == state.step and folder.has_weights_of(checkpoint)
    is_chosen_state = model.training.get("run_steps") == state.step and folder.exists(WEIGHTS)
    return (is_last_state or is_chosen_state) and model.training.get("finished", model.has_samples)


def _begin(
    folder: RunFolder,
    checkpoint: Path | None,
    task: Task,
    state: TrainState,
    command: str,
    repository: Repository | None,
) -> None:
    """The last checks, and then the folder is this run's."""
    files = model_files(state.pipeline.is_latent, getattr(state.settings, "autoguidance", False))
    folder.check_room(files, state.step, state.settings.max_train_steps)
    if repository and not repository.allows_copies:
        unet = state.pipeline.unet
        for source in uncleared_sources(unet, verdict_of(unet, state.pipeline.guide)):
            if task.source is None or source.digest != task.source.digest:  # this run's checks will not clear it
                raise unchecked_error(source)
    if repository:
        check_pushable(repository, state.pipeline, Origin.of(str(folder.root)) if folder.continues else None)
    flags = {name: value for name, value in asdict(state.settings).items() if name != "logging_dir"}
    folder.begin(checkpoint, state.step, {"command": command, **flags})


def _own_callbacks(
    trainer: Trainer, folder: RunFolder, repository: Repository | None, has_others: bool, cleanup: ExitStack
) -> list[TrainCallback]:
    tracker = Tracker(folder, trainer.extras)
    progress = Progress()
    writer = CheckpointWriter(folder, repository.id if repository else trainer.state.settings.hub_model_id)
    for close in (tracker.close, progress.close, writer.wait):
        cleanup.callback(close)
    checkpoints = Checkpoints(trainer, writer, waits=has_others)
    previews = Previews(trainer)
    export = Export(trainer, checkpoints, previews, repository)
    records = [FileLog(folder, trainer.extras), tracker, progress]
    return [*records, *trainer.task.callbacks(trainer), checkpoints, previews, export]


def _publish(repository: Repository | None, folder: RunFolder) -> tuple[float | None, str | None]:
    """The model's held-out loss, and where it was pushed."""
    held_out_loss = SavedModel.read(folder.root).training.get("held_out_loss")
    if repository is None:
        return held_out_loss, None
    try:
        return held_out_loss, push_to(repository, folder.root)
    except InputError as error:
        raise RunError(f"{failed_push(repository, folder.root)}: {error}") from error
