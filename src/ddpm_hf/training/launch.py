"""What `accelerate launch`, or a caller's `Accelerator`, asks of a run. Each request is honoured or refused by name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.tracking import get_available_trackers
from accelerate.utils import TorchDynamoPlugin, parse_flag_from_env

from ..config.training import RunConfig
from ..errors import InputError, flag
from ..runtime.devices import DTYPE_NAMES, compute_dtype

SHARDING = {
    "FSDP": "ACCELERATE_USE_FSDP",
    "DeepSpeed": "ACCELERATE_USE_DEEPSPEED",
    "Megatron-LM": "ACCELERATE_USE_MEGATRON_LM",
    "A parallelism config": "ACCELERATE_USE_PARALLELISM_CONFIG",
}


def check_launch(accelerator: Accelerator | None) -> None:
    """Refuse what the trainer cannot do. A plugin that is passed to an `Accelerator` sets these variables too."""
    for name, variable in SHARDING.items():
        if parse_flag_from_env(variable):
            raise InputError(f"{name} shards the model; launch with plain data parallelism")
    precision = accelerator.mixed_precision if accelerator else os.environ.get("ACCELERATE_MIXED_PRECISION")
    if precision == "fp8":
        raise InputError("Accelerate's fp8 covers no convolutions; launch with mixed precision in bf16 or fp16")
    if dynamo_plugin(accelerator).use_regional_compilation:
        raise InputError("our forward pass has no regions to compile; leave dynamo_use_regional_compilation out")
    if accelerator is None and os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") != "1":
        raise InputError(
            f"give {flag('gradient_accumulation_steps')} to the script, not to `accelerate launch` or its config"
        )
    if accelerator and (accelerator.split_batches or accelerator.parallelism_config):
        raise InputError("each process takes a whole batch; leave split_batches and parallelism_config out")


def dynamo_plugin(accelerator: Accelerator | None) -> Any:
    return accelerator.state.dynamo_plugin if accelerator else TorchDynamoPlugin()


def with_accelerator_flags[Config: RunConfig](config: Config, accelerator: Accelerator | None) -> Config:
    """Return `config` with the settings of the launcher, or of a caller's `accelerator`, as flags that were given."""
    given: dict[str, Any] = {} if dynamo_plugin(accelerator).backend == "NO" else {"compile": True}
    if accelerator:
        given["mixed_precision"] = accelerator.mixed_precision
        given["gradient_accumulation_steps"] = accelerator.gradient_accumulation_steps
        if config.device and torch.device(config.device).type != accelerator.device.type:
            raise InputError(f"{flag('device', config.device)} is given, but the accelerator has {accelerator.device}")
        if config.logger and accelerator.log_with and config.logger not in map(str, accelerator.log_with):
            raise InputError(f"{flag('logger', config.logger)} is given, but the accelerator has trackers of its own")
    for name, value in given.items():
        flagged = getattr(config, name)
        is_default = value is not True and value in ("no", 1)  # Accelerate's defaults yield to the config
        if flagged is None or (flagged == "auto" and not is_default):
            config = replace(config, **{name: value})
        elif flagged != value and not is_default:
            raise InputError(f"{flag(name, flagged)} is given, but Accelerate is set to {value}")
    return config


def choose_precision(config: RunConfig, device: torch.device) -> str:
    """Return fp32, bf16 or fp16. The launcher says "no" when it was told nothing, so only its other values count."""
    asked = config.mixed_precision
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if asked == "auto" and launched != "no":
        asked = launched
    return DTYPE_NAMES[compute_dtype("fp32" if asked == "no" else asked, device)]


@contextmanager
def own_accelerator(config: RunConfig) -> Iterator[Accelerator]:
    """Make an `Accelerator` for one run.

    All those of a process share their precision and accumulation, and a second precision raises. So that a caller
    can have one of their own before or after, the shared state is put aside meanwhile. The process group stays.
    """
    shared = [AcceleratorState._shared_state, GradientState._shared_state]
    saved = [dict(state) for state in shared]
    for state in shared:
        state.clear()
    try:
        yield Accelerator(
            mixed_precision="no" if config.precision == "fp32" else config.precision,
            gradient_accumulation_steps=config.gradient_accumulation_steps,
        )
    finally:
        for state, before in zip(shared, saved):
            state.clear()
            state.update(before)


def check_tracker(config: RunConfig) -> None:
    if config.logger and config.logger not in map(str, get_available_trackers()):
        raise InputError(
            f"{flag('logger', config.logger)} is not installed, or is no tracker of Accelerate's: "
            f"pip install {config.logger}"
        )
