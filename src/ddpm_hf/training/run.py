"""`train`: check everything, then set up a run and see it through."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedType, PartialState
from accelerate.tracking import get_available_trackers
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file

from ..errors import InputError, RunError
from ..execution import compute_dtype, reusing_memory
from ..exits import forgiving_output
from ..hub.card import SavedModel
from ..hub.origin import Origin
from ..hub.repository import Repository, find_token
from ..hub.upload import check_pushable, failed_push, push_to
from ..launch import on_main, start_processes
from ..runs.names import STATE_TENSORS
from ..runs.run_folder import RunFolder
from . import resuming
from .config import TrainConfig
from .interrupts import StopRequest
from .learner import Learner
from .loop import run_loop
from .settings import RunSettings, fill_in
from .setup import Setup, set_up
from .steward import Steward

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    steps: int
    seconds: float
    held_out_loss: float | None
    repo_id: str | None
    already_finished: bool = False  # so nothing in the folder has changed


def train(config: TrainConfig) -> TrainResult:
    """Train, export to `config.output_dir`, and push if asked. Under `accelerate launch`, call it in every process."""
    state, folder = start_processes(config.num_threads), RunFolder(config.output_dir)
    with ExitStack() as cleanup:
        cleanup.enter_context(forgiving_output())

        def claim() -> tuple[Path | None, dict[str, Any] | None]:
            cleanup.enter_context(folder)
            base = config.pretrained_model_name_or_path
            checkpoint = folder.find_checkpoint(config.resume_from_checkpoint, config.overwrite_output_dir, base)
            return checkpoint, resuming.read_earlier(checkpoint) if checkpoint else None

        checkpoint, earlier = on_main(state, claim)
        config = fill_in(config, earlier["settings"] if earlier else {}, state.num_processes)
        start_processes(config.num_threads)
        accelerator = _accelerator(config)
        repository = _repository(config, state)
        run = set_up(config, accelerator, checkpoint, earlier)
        folder.protect([*run.corpus.source.files(), config.model_config_name_or_path])

        if checkpoint and on_main(state, lambda: _is_finished(folder, checkpoint, run)):
            logger.info("This run finished at step %d, so nothing changes; to go on, give a longer length", run.at.step)
            repo_id = on_main(state, lambda: _publish(repository, folder))
            held_out_loss = SavedModel.read(folder.root).training.get("held_out_loss")
            return TrainResult(folder.root, run.at.step, run.at.seconds, held_out_loss, repo_id, already_finished=True)

        learner = _learner(accelerator, run, checkpoint)
        state.wait_for_everyone()  # all have read the checkpoint before its folder changes

        def begin() -> None:
            folder.check_model_is_ours()
            if repository:
                check_pushable(repository, run.pipeline, Origin.of(str(folder.root)) if folder.continues else None)
            folder.begin(checkpoint, run.at.step, {"command": config.command, **_without_paths(run.settings)})

        on_main(state, begin)
        steward = None
        if state.is_main_process:
            steward = Steward(learner, run.pipeline, run.corpus, run.at, run.data, folder, repository)
            cleanup.callback(steward.close)
        with StopRequest() as stop, reusing_memory(learner.device):
            run_loop(learner, run.at, steward, stop)
        if steward:
            steward.finish()
        repo_id = _publish(repository, folder)
    return TrainResult(folder.root, run.at.step, run.at.seconds, steward.held_out_loss if steward else None, repo_id)


def _repository(config: TrainConfig, state: PartialState) -> Repository | None:
    """For the first process. Only the token is checked: nothing is created until the data is known to be good."""
    if not config.push_to_hub:
        return None
    on_main(state, lambda: bool(find_token(config.hub_token)))  # so that all processes stop if there is none
    if not state.is_main_process:
        return None
    name = config.hub_model_id or Path(config.output_dir).resolve().name
    return Repository(name, bool(config.hub_private_repo), config.hub_token, config.hub_overwrite)


def _publish(repository: Repository | None, folder: RunFolder) -> str | None:
    if repository is None:
        return None
    try:
        return push_to(repository, folder.root)
    except InputError as error:
        raise RunError(f"{failed_push(repository, folder.root)}: {error}") from error


def _without_paths(settings: RunSettings) -> dict[str, Any]:
    return {name: value for name, value in asdict(settings).items() if name != "logging_dir"}


def _is_finished(folder: RunFolder, checkpoint: Path, run: Setup) -> bool:
    """No step is left, and the last export was made. Earlier releases did not record that, but drew its samples."""
    if run.settings.progress(run.at.step, run.at.seconds) < 1 or not folder.is_up_to_date(checkpoint, run.at.step):
        return False
    model = SavedModel.read(folder.root)
    return model.training.get("steps") == run.at.step and model.training.get("finished", model.has_samples)


def _accelerator(config: TrainConfig) -> Accelerator:
    if config.logger and config.logger not in map(str, get_available_trackers()):
        raise InputError(
            f"--logger {config.logger} is not installed, or is no tracker of Accelerate's: pip install {config.logger}"
        )
    # `execution` picks each operation's precision itself, and `Learner` accumulates.
    accelerator = Accelerator(
        mixed_precision="no",
        log_with=config.logger,
        project_config=ProjectConfiguration(logging_dir=str(Path(config.output_dir, str(config.logging_dir)))),
    )
    if accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM):
        raise InputError(f"{accelerator.distributed_type.value} shards the model; launch with plain data parallelism")
    if accelerator.gradient_accumulation_steps != 1:
        raise InputError("give --gradient_accumulation_steps to the script, not to `accelerate launch` or its config")
    return accelerator


def _learner(accelerator: Accelerator, run: Setup, checkpoint: Path | None) -> Learner:
    dtype = compute_dtype(run.settings.precision, accelerator.device)
    learner = Learner(accelerator, run.pipeline, run.corpus, run.settings, dtype)
    if checkpoint:
        learner.updater.restore(load_file(checkpoint / STATE_TENSORS))
    return learner
