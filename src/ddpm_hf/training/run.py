"""`train`: check everything, then set up a run and see it through."""

import json
import logging
import math
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.tracking import get_available_trackers
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file

from ..checkpoint_folders import STATE_JSON, STATE_TENSORS
from ..data.cache import choose_size
from ..data.report import describe
from ..data.sources import open_source
from ..errors import InputError
from ..execution import compute_dtype, reusing_memory
from ..hub.upload import open_repository
from ..launch import on_main, start_processes
from ..notes import read_note, write_note
from ..pipeline import DDPMPipeline
from ..unet import as_pair
from . import recipes, resuming, run_folder
from .config import TrainConfig
from .corpus import Corpus, load_corpus
from .interrupts import StopRequest
from .learner import Learner
from .loop import run_loop
from .models import Blueprint, new_model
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


def train(config: TrainConfig) -> TrainResult:
    """Train, export to `config.output_dir`, and push if asked. Under `accelerate launch`, call it in every process."""
    state, folder = start_processes(config.num_threads), Path(config.output_dir)
    accelerator = _accelerator(config)
    with ExitStack() as cleanup:

        def claim() -> tuple[Path | None, str | None]:
            cleanup.callback(run_folder.lock(folder).release)
            checkpoint, name = (run_folder.find_checkpoint(config), config.hub_model_id or folder.resolve().name)
            return checkpoint, open_repository(
                name, config.hub_private_repo, config.hub_token
            ) if config.push_to_hub else None

        checkpoint, repo_id = on_main(state, claim)
        learner, pipeline, corpus, at, record = _set_up(accelerator, config, checkpoint)
        state.wait_for_everyone()  # all have read the checkpoint before its folder changes
        on_main(state, lambda: run_folder.take_over(config, checkpoint, at.step))
        steward = Steward(learner, pipeline, corpus, at, record, repo_id) if state.is_main_process else None
        if steward:
            cleanup.callback(steward.close)
        with StopRequest() as stop, reusing_memory(learner.device):
            run_loop(learner, at, steward, stop)
            if steward:
                steward.checkpoint()
                steward.writer.wait()
        if steward:
            steward.finish()
            steward.publish()
    return TrainResult(folder, at.step, at.seconds, steward.held_out_loss if steward else None, repo_id)


def _accelerator(config: TrainConfig) -> Accelerator:
    if config.logger and config.logger not in map(str, get_available_trackers()):
        raise InputError(
            f"--logger {config.logger} is not installed, or is no tracker of Accelerate's: pip install {config.logger}"
        )
    # `execution` picks each operation's precision itself, and `Learner` accumulates.
    accelerator = Accelerator(
        mixed_precision="no",
        log_with=config.logger,
        project_config=ProjectConfiguration(logging_dir=str(Path(config.output_dir, config.logging_dir))),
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


def _read_pictures(config: TrainConfig, blueprint: Blueprint) -> Corpus:
    source = open_source(config, need_labels=config.class_conditional)
    size = config.size or (as_pair(blueprint.size) if blueprint.size else choose_size(source, config))
    blueprint.check_size(size)
    if blueprint.pipeline and config.channels not in (None, blueprint.channels):
        raise InputError(f"--channels is {config.channels}, but the model has {blueprint.channels}")
    corpus = load_corpus(source, config, size, config.channels or blueprint.channels, config.recipe != "paper")
    for line in describe(source, corpus.pictures):
        logger.info("%s", line)
    return corpus


def _set_up(
    accelerator: Accelerator, config: TrainConfig, checkpoint: Path | None
) -> tuple[Learner, DDPMPipeline, Corpus, Position, dict[str, Any]]:
    device, blueprint = accelerator.device, Blueprint.of(config, checkpoint)
    earlier = json.loads((checkpoint / STATE_JSON).read_text()) if checkpoint else None
    if earlier and blueprint.pipeline:
        resuming.check_same_model(config, blueprint.pipeline, earlier)
    corpus = _read_pictures(config, blueprint)
    data = resuming.describe_data(corpus, config.class_conditional)
    if earlier and blueprint.pipeline:
        resuming.check_same_data(data, earlier["data"])
        pipeline, network = blueprint.pipeline, earlier["settings"]["network"]
        at = Position(earlier["step"], earlier["seen"], earlier["seconds"])
    else:
        (pipeline, network), at = new_model(config, blueprint, corpus, device), Position()

    situation = recipes.Situation(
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
    recipe, dtype = recipes.decide(config, situation, earlier and earlier["settings"]), _dtype(config, device)
    learner = Learner(accelerator, pipeline, corpus, config, recipe, dtype)
    settings = recipes.settings(
        config, recipe, network=network, processes=situation.processes, precision=DTYPE_NAMES[dtype]
    )
    if checkpoint and earlier:
        learner.updater.restore(load_file(checkpoint / STATE_TENSORS))
        logger.info("Resuming from %s", checkpoint)
        resuming.report_changes(settings, earlier["settings"])
    before = read_note(pipeline.unet, "training") if earlier else {}
    write_note(pipeline.unet, "training", before | _card_facts(config, corpus, learner, settings))
    _announce(pipeline, corpus, learner, settings)
    return learner, pipeline, corpus, at, {"settings": settings, "data": data}


def _card_facts(config: TrainConfig, corpus: Corpus, learner: Learner, settings: dict[str, Any]) -> dict[str, Any]:
    """These are published, so a local path gives only its last part."""
    device, base = learner.device, config.pretrained_model_name_or_path
    kind = f"{torch.get_num_threads()}-thread CPU" if device.type == "cpu" else device.type
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    facts = {
        "data": corpus.source.name,
        "dataset_id": corpus.source.hub_id,
        "pictures": len(corpus.members),
        "batch_size": learner.pictures_per_step,
        "flips": settings["random_flip"],
        "ema": config.use_ema,
        "hardware": kind if settings["processes"] == 1 else f"{settings['processes']} x {kind}",
        **{name: settings[name] for name in ("recipe", "optimizer", "learning_rate", "loss", "precision")},
    }
    optional = {"credit": config.data_credit, "license": config.license}
    if base:
        is_local = Path(base).expanduser().exists()
        optional |= {
            "base_model": Path(base).resolve().name if is_local else str(base),
            "base_model_id": None if is_local else str(base),
        }
    return facts | {name: value for name, value in optional.items() if value}


def _announce(pipeline: DDPMPipeline, corpus: Corpus, learner: Learner, settings: dict[str, Any]) -> None:
    recipe, held_out = learner.recipe, len(corpus.held_out_members)
    limits = [
        f"{limit:,g} {unit}"
        for limit, unit in ((recipe.max_train_steps, "steps"), (recipe.max_train_minutes, "minutes"))
        if limit
    ]
    origin = corpus.source.held_out.split if corpus.source.held_out else "the training pictures"
    logger.info("Held out: %s", f"{held_out} from {origin}" if held_out else "none, so there is no held-out loss")
    logger.info(
        f"Model: {settings['network']}, {pipeline.unet.num_parameters():,} parameters, predicting "
        f"{pipeline.diffusion.prediction_type}, in {settings['precision']} "
        f"on {settings['processes']} x {learner.device.type}"
    )
    logger.info(
        f"Recipe: {settings['recipe']} ({recipe.optimizer} at {recipe.learning_rate:g}, {recipe.loss} loss), "
        f"batch {learner.pictures_per_step}, for {' or '.join(limits)}"
    )
