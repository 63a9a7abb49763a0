"""`RunSettings`: every choice of a run, decided. Checkpoints record it whole, so a resumed run is the same run."""

import math
import os
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ..errors import InputError
from .config import TrainConfig
from .recipes import Recipe, Situation, default_recipe

LENGTHS = ("max_train_steps", "max_train_minutes", "num_epochs")


@dataclass(frozen=True, kw_only=True)
class RunSettings(Recipe):
    """`TrainConfig`'s fields of the same names, and last what the run found out for itself.

    Left out are where things are, the token, and what a command is asked to do once: resume, overwrite and push.
    """

    dataset_config_name: str | None
    split: str | None
    image_column: str | None
    label_column: str | None
    center_crop: bool
    value_range: str | tuple[float, float] | None
    preserve_input_precision: bool
    skip_damaged: bool
    dataloader_num_workers: int
    class_conditional: bool
    label_dropout: float

    recipe: str
    seed: int
    gradient_accumulation_steps: int
    adam_beta1: float
    adam_epsilon: float
    adam_weight_decay: float
    max_grad_norm: float
    use_ema: bool
    ema_inv_gamma: float | None
    ema_power: float | None

    mixed_precision: str
    gradient_checkpointing: bool
    compile: bool
    num_threads: int | None
    tune: bool | None

    checkpointing_steps: int | None
    checkpoints_total_limit: int | None
    save_model_epochs: int | None
    save_images_epochs: int | None
    eval_batch_size: int
    ddpm_num_inference_steps: int | None
    logging_steps: int
    logger: str | None
    logging_dir: str  # from the output folder

    hub_model_id: str | None
    hub_private_repo: bool
    license: str | None
    data_credit: str | None

    network: str
    processes: int
    precision: str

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


def fill_in(config: TrainConfig, earlier: dict[str, Any], processes: int) -> TrainConfig:
    """What `config` leaves out is as in the `earlier` settings of a resumed run, or else the flag's default.

    The length is one choice, whichever of its flags makes it.
    """
    kept = {spec.name for spec in fields(RunSettings)} & earlier.keys()
    if any(getattr(config, name) for name in LENGTHS):
        kept -= {*LENGTHS}
    values = {
        spec.name: earlier[spec.name] if spec.name in kept else spec.metadata["default"]
        for spec in fields(config)
        if getattr(config, spec.name) is None
    }
    filled = replace(config, **values)
    if earlier and config.train_batch_size is None and (processes != earlier["processes"] or filled.recipe == "paper"):
        return replace(filled, **_same_step(config, earlier, processes))
    return filled


def _same_step(config: TrainConfig, earlier: dict[str, Any], processes: int) -> dict[str, Any]:
    """Share a step's pictures out anew. If the passes can be, the run even keeps its random draws."""
    passes = earlier["gradient_accumulation_steps"] * earlier["processes"]
    pictures = earlier["train_batch_size"] * passes
    accumulation = config.gradient_accumulation_steps or math.ceil(passes / processes)
    if pictures % (accumulation * processes):
        raise InputError(
            f"the run's batch of {pictures} cannot be shared evenly among {accumulation * processes} passes; "
            "give --train_batch_size to change it"
        )
    return {"train_batch_size": pictures // (accumulation * processes), "gradient_accumulation_steps": accumulation}


def decide(config: TrainConfig, situation: Situation, earlier: dict[str, Any], precision: str) -> RunSettings:
    """`config` has been filled in; what it still leaves open is the recipe's choice."""
    values: dict[str, Any] = {spec.name: getattr(config, spec.name, None) for spec in fields(RunSettings)}
    values["ema_exponent"] = earlier.get("ema_exponent")
    defaults = asdict(default_recipe(config, situation))
    if any(getattr(config, name) for name in LENGTHS):
        del defaults["max_train_steps"]
    values |= {name: value for name, value in defaults.items() if values[name] is None}
    values |= {"network": situation.network, "processes": situation.processes, "precision": precision}
    logs = os.path.join(config.output_dir, str(config.logging_dir))
    values["logging_dir"] = os.path.relpath(logs, config.output_dir)
    settings = RunSettings(**values)
    if config.num_epochs and not config.max_train_steps:
        steps = math.ceil(config.num_epochs * situation.pictures / settings.pictures_per_step)
        settings = replace(settings, max_train_steps=steps)
    return settings
