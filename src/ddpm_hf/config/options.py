"""Config fields that carry their own help, so that a flag and its Python name are written once."""

import os
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, Literal, get_args, get_origin

from ..errors import InputError, check_choice, check_range, flag

SAMPLERS = {"fast": 20, "ddim": 50, "ddpm": None}  # with the steps that give finished pictures; None is the whole chain
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
CHANNEL_COUNTS = (1, 3, 4)  # of ordinary pictures
MAX_BANDS = 256
LUMA = (0.299, 0.587, 0.114)  # as Pillow makes grey
GRID_PICTURES = 100


def option(
    default: Any,
    help: str,
    *,
    resume: Literal["kept", "fixed"] | None = None,
    choices: Sequence[Any] | None = None,
    within: tuple[float, ...] | None = None,
    group: str | None = None,
    secret: bool = False,
) -> Any:
    """Declare a flag, which is also a field of its config.

    Args:
        default: Its value if neither the user, a checkpoint nor a recipe decides it.
        help: Its line in `--help`. A field with none is no flag: the run finds it out for itself.
        resume: `kept` stores it in checkpoints, so that a resume which leaves it out keeps its value. `fixed` also
            refuses another value. In a run's config, such a field is None until the run has decided it.
        choices: The values that it takes.
        within: Its range, as (lowest,) or (lowest, highest).
        group: Starts a new heading in `--help`.
        secret: Keeps it out of the config's `repr`.
    """
    about = {"help": help, "resume": resume, "choices": choices, "within": within, "group": group, "default": default}
    return field(default=None if resume else default, metadata=about, repr=bool(help) and not secret)


kept = partial(option, resume="kept")
fixed = partial(option, resume="fixed")


def option_of(config: Any, name: str) -> Any:
    """Declare another config's flag once more."""
    spec = next(spec for spec in fields(config) if spec.name == name)
    return field(default=spec.default, metadata={**spec.metadata, "group": None})


def value_types(spec: Field) -> tuple[tuple[Any, ...], bool]:
    """Return the types that a field's values may have, and whether it holds a list of them."""
    kinds = get_args(spec.type) if isinstance(spec.type, UnionType) else (spec.type,)
    is_list = get_origin(kinds[0]) is list
    return get_args(kinds[0]) if is_list else kinds, is_list


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks its fields, and expands `~` in paths, which a shell leaves alone after `--flag=`."""

    can_resume: ClassVar[bool] = False  # otherwise a field that is None takes its default at once

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is None and spec.metadata["resume"] and not self.can_resume:
                value = spec.metadata["default"]
            if value is None:
                continue
            kinds, is_list = value_types(spec)
            if is_list:
                values = value if isinstance(value, list | tuple) else [value]
                checked = [_checked(spec, kinds, each) for each in values]
            else:
                checked = _checked(spec, kinds, value)
            object.__setattr__(self, spec.name, checked)

    def check_one_of(self, purpose: str, *names: str) -> None:
        """Refuse more than one of these flags."""
        if len(given := [flag(name) for name in names if getattr(self, name) is not None]) > 1:
            raise InputError(f"{' and '.join(given)} each {purpose}; give one")


def _checked(spec: Field, kinds: tuple[Any, ...], value: Any) -> Any:
    name = flag(spec.name)
    if spec.metadata["choices"]:
        check_choice(name, value, spec.metadata["choices"])
    if spec.metadata["within"]:
        check_range(name, value, *spec.metadata["within"], whole=kinds[0] is int)
    if Path not in kinds:
        return value
    if not str(value).strip():
        raise InputError(f"{name} is empty, as when a shell variable is not set")
    expanded = os.path.expanduser(value)
    return expanded if isinstance(value, str) else Path(expanded)


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    device: str | None = option(None, "cpu, cuda, cuda:1, mps and so on (default: the best at hand)", group="hardware")
    num_threads: int | None = kept(None, "CPU threads for each process", within=(1,))


@dataclass(frozen=True, kw_only=True)
class ModelOptions(DeviceOptions):
    """The flags of every job that opens a model."""

    allow_pickle: bool = option(
        False, "read the tensors, and nothing else, of a model that has only pickled .bin weights", group="model files"
    )


_DEFAULT_STEPS = ", ".join(f"{steps or 'all'} for {name}" for name, steps in SAMPLERS.items())


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """How a numbered series of pictures is drawn."""

    sampler: str = option("fast", "how to sample; `ddpm` is the paper's chain", choices=[*SAMPLERS], group="sampling")
    num_inference_steps: int | None = option(
        None, f"sampling steps (default: {_DEFAULT_STEPS}; 2 for an upscaler)", within=(1,)
    )
    guidance_scale: float = option(1.0, "above 1, follow the class or condition more closely", within=(0,))
    autoguidance_scale: float | None = option(
        None, "how far the model's guide improves samples; 1 turns it off (default: the model's own)", within=(0,)
    )
    precision: str = option("auto", "the number format that the networks compute in", choices=PRECISIONS)
    batch_size: int | None = option(None, "pictures at once (default: as many as suit the hardware)", within=(1,))
    seed: int = option(0, "fixes every random draw", within=(0,))


@dataclass(frozen=True, kw_only=True)
class HubOptions(Options):
    hub_model_id: str | None = kept(
        None, "the repository, as org/name (default in a run: the output folder's name)", group="publishing"
    )
    hub_private_repo: bool = kept(False, "make the repository private")
    hub_overwrite: bool = option(False, "replace an unrelated model, or a card edited on the Hub")
    allow_copies: bool = kept(False, "keep, or publish, a model that copies or has not been checked for copies")
    hub_token: str | None = option(None, "a Hub token (default: the one you logged in with)", secret=True)
