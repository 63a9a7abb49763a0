"""`RunSettings`: every choice of a run, decided. Checkpoints record it whole, so a resumed run is the same run."""

import logging
import math
import os
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

import torch

from ..errors import InputError, flag
from ..runtime.devices import DTYPE_NAMES, DTYPES, compute_dtype
from ..runtime.processes import Processes
from .config import RunConfig

logger = logging.getLogger(__name__)

LENGTHS = ("max_train_steps", "max_train_minutes", "num_epochs")
Config = TypeVar("Config", bound=RunConfig)
Settings = TypeVar("Settings", bound="RunSettings")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """`RunConfig`'s fields of the same names, and last what the run found out for itself. A task adds its own.

    Left out are where things are, the token, and what a command is asked to do once: resume, overwrite and push.
    """

    seed: int
    max_train_steps: int | None
    max_train_minutes: float | None

    train_batch_size: int
    gradient_accumulation_steps: int
    optimizer: str
    learning_rate: float
    lr_scheduler: str
    lr_warmup_steps: int
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    adam_weight_decay: float
    max_grad_norm: float
    use_ema: bool
    ema_max_decay: float
    ema_inv_gamma: float | None
    ema_power: float | None

    mixed_precision: str
    gradient_checkpointing: bool
    compile: bool
    num_threads: int | None

    checkpointing_steps: int | None
    checkpoints_total_limit: int | None
    save_model_epochs: int | None
    save_images_epochs: int | None
    eval_batch_size: int
    logging_steps: int
    logger: str | None
    logging_dir: str  # from the output folder

    hub_model_id: str | None
    hub_private_repo: bool
    allow_copies: bool
    license: str | None

    ema_exponent: int | None  # see `EmaSchedule`
    network: str  # a preset's name, "custom" or "pretrained"
    processes: int
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def passes(self) -> int:
        """In one step, over all processes."""
        return self.gradient_accumulation_steps * self.processes

    @property
    def pictures_per_step(self) -> int:
        return self.train_batch_size * self.passes

    def progress(self, step: int, seconds: float) -> float:
        """The share of the run's steps or minutes that is spent, whichever is larger."""
        steps, minutes = self.max_train_steps, self.max_train_minutes
        return max(step / steps if steps else 0, seconds / (60 * minutes) if minutes else 0)


def has_length(config: RunConfig) -> bool:
    return any(getattr(config, name, None) for name in LENGTHS)


def fill_in(config: Config, kind: type[RunSettings], earlier: dict[str, Any], processes: int) -> Config:
    """What `config` leaves out is as in the `earlier` settings of a resumed run, or else the flag's default.

    The length is one choice, whichever of its flags makes it.
    """
    kept = {spec.name for spec in fields(kind)} & earlier.keys()
    if has_length(config):
        kept -= {*LENGTHS}
    values = {
        spec.name: earlier[spec.name] if spec.name in kept else spec.metadata["default"]
        for spec in fields(config)
        if getattr(config, spec.name) is None
    }
    filled = replace(config, **values)
    if not earlier or config.train_batch_size is not None:
        return filled
    if processes != earlier["processes"] or earlier.get("recipe") == "paper":
        return replace(filled, **_same_step(config, earlier, processes))
    return filled


def _same_step(config: RunConfig, earlier: dict[str, Any], processes: int) -> dict[str, Any]:
    """Share a step's pictures out anew. If the passes can be, the run even keeps its random draws."""
    passes = earlier["gradient_accumulation_steps"] * earlier["processes"]
    pictures = earlier["train_batch_size"] * passes
    accumulation = config.gradient_accumulation_steps or math.ceil(passes / processes)
    if pictures % (accumulation * processes):
        raise InputError(
            f"the run's batch of {pictures} cannot be shared evenly among {accumulation * processes} passes; "
            f"give {flag('train_batch_size')} to change it"
        )
    return {"train_batch_size": pictures // (accumulation * processes), "gradient_accumulation_steps": accumulation}


def decide(kind: type[Settings], config: RunConfig, processes: Processes, defaults: dict[str, Any]) -> Settings:
    """`config` has been filled in; what it still leaves open, or has no field for, comes from `defaults`."""
    values: dict[str, Any] = {spec.name: getattr(config, spec.name, None) for spec in fields(kind)}
    for name, value in defaults.items():
        if values[name] is None and not (name in LENGTHS and has_length(config)):
            values[name] = value
    logs = os.path.join(config.output_dir, str(config.logging_dir))
    values["logging_dir"] = os.path.relpath(logs, config.output_dir)
    values["processes"] = processes.count
    values["precision"] = _precision(config, processes.device)
    return kind(**values)


def _precision(config: RunConfig, device: torch.device) -> str:
    asked = str(config.mixed_precision)
    # The launcher says "no" when it was told nothing, so only its other values count.
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if asked == "auto" and launched in ("bf16", "fp16"):
        asked = launched
    return DTYPE_NAMES[compute_dtype("fp32" if asked == "no" else asked, device)]


def settle_resumed(settings: Settings, earlier: dict[str, Any]) -> Settings:
    """Say what has changed since a checkpoint's state `earlier`.

    If no step is left, only the export may change: the model must not claim settings that it never trained with.
    """
    before = earlier["settings"]
    changed = {name: value for name, value in asdict(settings).items() if before.get(name, value) != value}
    if settings.progress(earlier["step"], earlier["seconds"]) >= 1:
        return replace(settings, **{name: before[name] for name in changed if name not in (*LENGTHS, "allow_copies")})
    for name, value in changed.items():
        logger.info("Changed on resume: %s %s -> %s", name, before[name], value)
    return settings


def describe_length(settings: RunSettings) -> str:
    limits = {"steps": settings.max_train_steps, "minutes": settings.max_train_minutes}
    return " or ".join(f"{limit:,g} {unit}" for unit, limit in limits.items() if limit)
