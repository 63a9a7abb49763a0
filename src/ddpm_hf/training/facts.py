"""What a model records of its training. Its card is filled in from this, and both are published."""

import json
from typing import Any

import torch
import xxhash

from ..hub.card import LICENCE_KEYS
from ..models.notes import read_note, write_note
from ..models.verdict import record_verdict, sources_of
from ..pipeline.pipeline import DDPMPipeline
from .settings import RunSettings
from .state import TrainState


def update_facts(pipeline: DDPMPipeline, **facts: Any) -> None:
    """A value of None removes the fact."""
    merged = (read_note(pipeline.unet, "training") or {}) | facts
    write_note(pipeline.unet, "training", {name: value for name, value in merged.items() if value not in (None, "")})


def run_id(*start: Any) -> str:
    """The same command on the same inputs repeats it."""
    return xxhash.xxh3_64_hexdigest(json.dumps(start).encode())


def record_settings(pipeline: DDPMPipeline, settings: RunSettings, device: torch.device) -> None:
    hardware = f"{torch.get_num_threads()}-thread CPU" if device.type == "cpu" else device.type
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    update_facts(
        pipeline,
        batch_size=settings.pictures_per_step,
        ema=settings.use_ema,
        hardware=hardware if settings.processes == 1 else f"{settings.processes} x {hardware}",
        optimizer=settings.optimizer,
        learning_rate=settings.learning_rate,
        precision=settings.precision,
    )
    if settings.license and settings.license != read_note(pipeline.unet, "training").get("license"):
        update_facts(pipeline, **dict.fromkeys(LICENCE_KEYS) | {"license": settings.license})


def record_progress(pipeline: DDPMPipeline, state: TrainState) -> None:
    update_facts(pipeline, steps=state.step, seconds=round(state.seconds, 1), held_out_loss=None, finished=False)
    verdict = read_note(pipeline.unet, "training").get("copies")
    if verdict and pipeline.student_steps:  # its teacher's verdict follows its weights
        checked = [source.digest for source in sources_of(pipeline.unet)]
        record_verdict(pipeline.unet, None, {"checked": checked, "is_inherited": True} | verdict)
    elif verdict and verdict["step"] != state.step:
        update_facts(pipeline, copies=None)
