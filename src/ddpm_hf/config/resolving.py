"""How a run decides each flag: as it was given, or else as in the checkpoint, by the recipe, or by its default."""

import logging
import math
from dataclasses import fields, replace
from typing import Any

from ..errors import InputError, flag
from .training import LENGTHS, RunConfig

logger = logging.getLogger(__name__)


def stored_settings(config: RunConfig) -> dict[str, Any]:
    """Return what a checkpoint records. That leaves out paths, the token, and requests such as to overwrite."""
    return {spec.name: getattr(config, spec.name) for spec in fields(config) if spec.metadata["resume"]}


def with_checkpoint[Config: RunConfig](config: Config, stored: dict[str, Any], processes: int) -> Config:
    """Fill in what was left out from a checkpoint's `stored` settings, or else with the flag's default."""
    values: dict[str, Any] = {}
    for spec in fields(config):
        name, resume = spec.name, spec.metadata["resume"]
        given = getattr(config, name) if spec.metadata["help"] else None
        if resume == "fixed" and given is not None and stored.get(name, given) != given:
            raise InputError(f"cannot resume: {flag(name)} is {given}, but the checkpoint has {stored[name]}")
        # The length is one choice, whichever of its flags makes it.
        if given is None and not (name in LENGTHS and config.has_length):
            values[name] = stored[name] if resume and name in stored else spec.metadata["default"]
    if config.has_length or not stored:
        values["has_default_length"] = not config.has_length
    is_reshared = stored and (processes != stored["processes"] or stored.get("recipe") == "paper")
    if is_reshared and config.train_batch_size is None:
        values |= _same_batch(config, stored, processes)
    values["processes"] = processes
    return replace(config, **values)


def _same_batch(config: RunConfig, stored: dict[str, Any], processes: int) -> dict[str, Any]:
    """Share a step's pictures out anew. If the passes can be shared, the run even keeps its random draws."""
    passes = stored["gradient_accumulation_steps"] * stored["processes"]
    pictures = stored["train_batch_size"] * passes
    accumulation = config.gradient_accumulation_steps or math.ceil(passes / processes)
    if pictures % (accumulation * processes):
        raise InputError(
            f"the run's batch of {pictures} cannot be shared evenly among {accumulation * processes} passes; "
            f"give {flag('train_batch_size')} to change it"
        )
    return {"train_batch_size": pictures // (accumulation * processes), "gradient_accumulation_steps": accumulation}


def with_recipe[Config: RunConfig](config: Config, recipe: dict[str, Any]) -> Config:
    """Fill in what is still open from a `recipe`."""
    is_open = {name: getattr(config, name) is None and not (name in LENGTHS and config.has_length) for name in recipe}
    return replace(config, **{name: value for name, value in recipe.items() if is_open[name]})


def report_changes[Config: RunConfig](config: Config, resumed: dict[str, Any]) -> Config:
    """Say what has changed since the checkpoint whose state is `resumed`.

    If no step is left, only the export may change: the model must not claim settings that it never trained with.
    """
    stored = resumed["settings"]
    changed = {name: value for name, value in stored_settings(config).items() if stored.get(name, value) != value}
    if config.progress(resumed["step"], resumed["seconds"]) >= 1:
        return replace(config, **{name: stored[name] for name in changed if name not in (*LENGTHS, "allow_copies")})
    for name, value in changed.items():
        logger.info("Changed on resume: %s %s -> %s", name, stored[name], value)
    return config
