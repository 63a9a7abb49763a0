"""`train`: check everything, then set up a run and see it through."""

import logging
import math
import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.tracking import get_available_trackers
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file

from ..data.cache import choose_size, usual_size
from ..data.report import describe
from ..data.sources import open_source
from ..errors import InputError
from ..execution import compute_dtype, reusing_memory
from ..exits import forgiving_output
from ..hub.card import SavedModel
from ..hub.origin import Origin
from ..hub.repository import Repository
from ..hub.upload import check_pushable, push_to
from ..images import Encoding
from ..images.ranges import Ranges
from ..launch import on_main, start_processes
from ..notes import read_note, write_note
from ..pipeline import DDPMPipeline
from ..runs.names import STATE_TENSORS
from ..runs.run_folder import RunFolder
from ..unet import as_pair
from . import facts, resuming
from .config import TrainConfig
from .corpus import Corpus, load_corpus
from .interrupts import StopRequest
from .learner import Learner
from .loop import run_loop
from .models import Blueprint, new_model
from .recipes import Situation
from .settings import LENGTHS, RunSettings, decide, fill_in
from .steward import Position, Steward

logger = logging.getLogger(__name__)

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    steps: int
    seconds: float
    held_out_loss: float | None
    repo_id: str | None
    already_finished: bool = False  # so nothing in the folder has changed


@dataclass(frozen=True)
class Setup:
    """A run that has passed every check."""

    settings: RunSettings
    pipeline: DDPMPipeline
    corpus: Corpus
    data: dict[str, Any]
    at: Position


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
        repository = _repository(config) if state.is_main_process else None
        run = _set_up(config, accelerator, checkpoint, earlier)
        folder.protect([*run.corpus.source.files(), config.model_config_name_or_path])

        if checkpoint and on_main(state, lambda: _is_finished(folder, checkpoint, run)):
            logger.info("This run finished at step %d, so nothing changes; to go on, give a longer length", run.at.step)
            repo_id = on_main(state, lambda: push_to(repository, folder.root) if repository else None)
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
        repo_id = push_to(repository, folder.root) if steward and repository else None
    return TrainResult(folder.root, run.at.step, run.at.seconds, steward.held_out_loss if steward else None, repo_id)


def _repository(config: TrainConfig) -> Repository | None:
    """So far only the token is checked: nothing is created until the data is known to be good."""
    if not config.push_to_hub:
        return None
    name = config.hub_model_id or Path(config.output_dir).resolve().name
    return Repository(name, bool(config.hub_private_repo), config.hub_token, config.hub_overwrite)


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


def _dtype(config: TrainConfig, device: torch.device) -> torch.dtype:
    # The launcher says "no" when it was told nothing, so only its other values count.
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    asked = launched if config.mixed_precision == "auto" and launched in ("bf16", "fp16") else config.mixed_precision
    return compute_dtype("fp32" if asked == "no" else str(asked), device)


def _read_pictures(config: TrainConfig, blueprint: Blueprint, known: Ranges | None) -> Corpus:
    source = open_source(config, need_labels=bool(config.class_conditional))
    size = config.size or (
        as_pair(blueprint.size) if blueprint.size else choose_size(source, config, 2 ** (blueprint.levels - 1))
    )
    blueprint.check_size(size)
    if blueprint.pipeline and config.channels not in (None, blueprint.channels):
        raise InputError(f"--channels is {config.channels}, but the model has {blueprint.channels}")
    corpus = load_corpus(source, config, size, config.channels or blueprint.channels, config.recipe != "paper", known)
    for line in describe(source, corpus.pictures):
        logger.info("%s", line)
    return corpus


def _set_up(
    config: TrainConfig, accelerator: Accelerator, checkpoint: Path | None, earlier: dict[str, Any] | None
) -> Setup:
    device, blueprint = accelerator.device, Blueprint.of(config, checkpoint)
    if earlier and blueprint.pipeline:
        resuming.check_same_model(config, blueprint.pipeline, earlier)
    corpus = _read_pictures(
        config, blueprint, blueprint.pipeline.encoding.ranges if earlier and blueprint.pipeline else None
    )
    data = resuming.describe_data(corpus, config.class_conditional)
    if earlier and blueprint.pipeline:
        resuming.check_same_data(data, earlier["data"], resuming.reads_differently(blueprint.pipeline, corpus))
        if config.class_conditional:
            resuming.check_same_classes(corpus.source.class_names, blueprint.pipeline.class_names)
        pipeline, network = blueprint.pipeline, earlier["settings"]["network"]
        at = Position(earlier["step"], earlier["seen"], earlier["seconds"])
    else:
        (pipeline, network), at = new_model(config, blueprint, corpus, device), Position()

    situation = Situation(
        network=network,
        width=pipeline.unet.config.block_out_channels[0],
        pixels=math.prod(corpus.pictures.size),
        pictures=len(corpus.members),
        prediction_type=pipeline.diffusion.prediction_type,
        learns_variance=pipeline.diffusion.learns_variance,
        fine_tunes=network == "pretrained",
        processes=accelerator.num_processes,
        device=device,
    )
    settings = decide(config, situation, earlier["settings"] if earlier else {}, DTYPE_NAMES[_dtype(config, device)])
    if earlier and settings.progress(at.step, at.seconds) >= 1:
        # No step will be taken, so the model must not claim settings that it never trained with.
        recorded = {name: value for name, value in earlier["settings"].items() if name in asdict(settings)}
        settings = replace(settings, **{name: value for name, value in recorded.items() if name not in LENGTHS})
        return Setup(settings, pipeline, corpus, data, at)
    if earlier:
        logger.info("Resuming from %s", checkpoint)
        resuming.report_changes(asdict(settings), earlier["settings"])
    before = (
        read_note(pipeline.unet, "training") if earlier else facts.starting_facts(config, settings, corpus, pipeline)
    )
    write_note(pipeline.unet, "training", facts.current_facts(before, settings, corpus, device))
    resized = usual_size(corpus.source)[0] != corpus.pictures.size
    converted = bool(config.channels or blueprint.channels) if not earlier else pipeline.encoding.converted
    Encoding(corpus.pictures.ranges, settings.preserve_input_precision, resized, converted).record(pipeline.unet)
    if settings.class_conditional:
        write_note(pipeline.unet, "no_class_trained", settings.label_dropout > 0)
    _announce(pipeline, corpus, settings, device)
    return Setup(settings, pipeline, corpus, data, at)


def _learner(accelerator: Accelerator, run: Setup, checkpoint: Path | None) -> Learner:
    dtype = compute_dtype(run.settings.precision, accelerator.device)
    learner = Learner(accelerator, run.pipeline, run.corpus, run.settings, dtype)
    if checkpoint:
        learner.updater.restore(load_file(checkpoint / STATE_TENSORS))
    return learner


def _announce(pipeline: DDPMPipeline, corpus: Corpus, settings: RunSettings, device: torch.device) -> None:
    held_out = len(corpus.held_out_members)
    limits = [
        f"{limit:,g} {unit}"
        for limit, unit in ((settings.max_train_steps, "steps"), (settings.max_train_minutes, "minutes"))
        if limit
    ]
    origin = corpus.source.held_out.split if corpus.source.held_out else "the training pictures"
    logger.info("Held out: %s", f"{held_out} from {origin}" if held_out else "none, so there is no held-out loss")
    logger.info(
        f"Model: {settings.network}, {pipeline.unet.num_parameters():,} parameters, predicting "
        f"{pipeline.diffusion.prediction_type}, in {settings.precision} on {settings.processes} x {device.type}"
    )
    logger.info(
        f"Recipe: {settings.recipe} ({settings.optimizer} at {settings.learning_rate:g}, {settings.loss} loss), "
        f"batch {settings.pictures_per_step}, for {' or '.join(limits)}"
    )
