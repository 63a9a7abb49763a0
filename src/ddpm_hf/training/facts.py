"""What a model records of its training. Its card is filled in from this, and both are published."""

import json
from dataclasses import asdict
from typing import Any

import torch
import xxhash

from ..execution import fingerprint
from ..hub.card import LICENCE_KEYS
from ..hub.origin import Origin
from ..loading import resolve_model
from ..notes import read_note
from ..pipeline import DDPMPipeline
from .config import TrainConfig
from .corpus import Corpus
from .recipes import Recipe
from .settings import LENGTHS, RunSettings


def starting_facts(
    config: TrainConfig, settings: RunSettings, corpus: Corpus, pipeline: DDPMPipeline
) -> dict[str, Any]:
    """A new run's id, which the same command on the same data repeats, and what it owes to a pretrained model."""
    recipe = {name: value for name, value in asdict(settings).items() if name in Recipe.__annotations__}
    recipe = {name: value for name, value in recipe.items() if name not in LENGTHS}
    start = [corpus.pictures.digest, fingerprint(pipeline.unet), pipeline.class_names, settings.seed, recipe]
    facts = {"run": xxhash.xxh3_64_hexdigest(json.dumps(start).encode())}
    if config.pretrained_model_name_or_path:
        origin = Origin.of(resolve_model(config.pretrained_model_name_or_path), config.cache_dir)
        facts |= origin.facts_for_fine_tune(read_note(pipeline.unet, "training") or {})
    return facts


def current_facts(
    before: dict[str, Any], settings: RunSettings, corpus: Corpus, device: torch.device
) -> dict[str, Any]:
    kind = f"{torch.get_num_threads()}-thread CPU" if device.type == "cpu" else device.type
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    facts = before | {
        "data": corpus.source.hub_id,
        "dataset_id": corpus.source.hub_id,
        "pictures": len(corpus.members),
        "batch_size": settings.pictures_per_step,
        "flips": settings.random_flip,
        "ema": settings.use_ema,
        "hardware": kind if settings.processes == 1 else f"{settings.processes} x {kind}",
        **{name: getattr(settings, name) for name in ("recipe", "optimizer", "learning_rate", "loss", "precision")},
    }
    if settings.data_credit:
        facts["credit"] = settings.data_credit
    if settings.license and settings.license != facts.get("license"):
        facts |= dict.fromkeys(LICENCE_KEYS) | {"license": settings.license}
    return {name: value for name, value in facts.items() if value not in (None, "")}
