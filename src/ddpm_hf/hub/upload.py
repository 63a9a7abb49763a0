"""Uploading a model and its card, and nothing else."""

import json
import os
import shlex
import tempfile
from pathlib import Path
from typing import Any

from ..config.data import DataConfig
from ..errors import RunError, speaks_in_flags
from ..evaluation.guard import check_against
from ..models.info import KEY
from ..models.verdict import check_publishable, copying_error
from ..pipeline.loading import load_resolved, resolve_model
from ..pipeline.pipeline import DDPMPipeline
from ..runs.names import README, UNET_CONFIG, WEIGHTS
from ..runtime.storage import checksum
from .card import LICENCE_KEYS, SavedModel
from .card_text import CardText
from .export import card_of_copy, save_copy
from .origin import Origin
from .repository import EXTRAS, Contents, Repository, card_digest


def push(
    model: str | os.PathLike,
    hub_model_id: str,
    private: bool = False,
    token: str | None = None,
    hub_overwrite: bool = False,
    allow_pickle: bool = False,
    allow_copies: bool = False,
    dataset: Any = None,
    **data: Any,
) -> str:
    """Upload a model folder, run folder or checkpoint in one commit.

    Args:
        model: Anything that `load_pipeline` opens.
        hub_model_id: The repository, as `org/name`. It is created if need be.
        private: Require that it is private.
        token: Default: the one you logged in with.
        hub_overwrite: Replace an unrelated model there, or a card that was edited there.
        allow_pickle: As in `load_pipeline`.
        allow_copies: Publish it even if it repeats its training pictures, or has not been checked for that.
        dataset: Its training pictures, in any form that `train` takes, to check it against first.
        data: The same as fields of `DataConfig`, such as `train_data_dir` or `dataset_name`.

    Returns:
        The repository's id.
    """
    location = resolve_model(model)
    return push_to(
        Repository(hub_model_id, private, token, hub_overwrite, allow_copies), location, allow_pickle, data, dataset
    )


def check_pushable(repository: Repository, pipeline: DDPMPipeline, origin: Origin | None) -> None:
    """All that a push checks, for a model that has yet to train. `origin` has its card, if it is resumed."""
    with tempfile.TemporaryDirectory() as name:
        for part in ("unet", "scheduler"):
            getattr(pipeline, part).save_config(Path(name, part))
        _prepare(repository, origin or Origin(None, None, None, [], None), Path(name), pipeline)


def push_to(
    repository: Repository,
    model: str | os.PathLike,
    allow_pickle: bool = False,
    data: dict[str, Any] | None = None,
    dataset: Any = None,
) -> str:
    """`model` is the very folder, or the Hub id, to load."""
    location = str(model)
    pipeline, origin = load_resolved(location, allow_pickle=allow_pickle), Origin.of(location)
    pipeline.set_progress_bar_config(disable=True)
    check = None
    if data or dataset is not None:
        check, verdict = check_against(pipeline, DataConfig(**data or {}), dataset)
        if verdict.is_copying and not repository.allows_copies:
            raise copying_error(verdict)
    if not repository.allows_copies:
        check_publishable(pipeline.unet, pipeline.guide)
    with tempfile.TemporaryDirectory() as name:
        staging = Path(name)
        save_copy(pipeline, origin, staging, check)
        there = _prepare(repository, origin, staging, pipeline)
        with repository.explained(RunError, failed_push(repository, model, allow_pickle, data)):
            repository.upload(staging, there)
    return repository.id


def failed_push(
    repository: Repository, model: str | os.PathLike, allow_pickle: bool = False, data: dict[str, Any] | None = None
) -> str:
    switches = {
        "private": repository.private,
        "hub_overwrite": repository.overwrite,
        "allow_pickle": allow_pickle,
        "allow_copies": repository.allows_copies,
    }
    given = {name: value for name, value in (switches | (data or {})).items() if value}
    if speaks_in_flags():
        flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
        flags = ["--hub_private_repo" if word == "--private" else word for word in flags]
        retry = shlex.join(["ddpm-hf", "push", str(model), "--hub_model_id", repository.id, *flags])
    else:
        arguments = [repr(str(model)), repr(repository.id), *(f"{name}={value!r}" for name, value in given.items())]
        retry = f"ddpm_hf.push({', '.join(arguments)})"
    return f"The model is safe in {model}; retry with `{retry}`. The push failed"


def _prepare(repository: Repository, origin: Origin, staging: Path, pipeline: DDPMPipeline) -> Contents:
    """Add the card to the model in `staging`, and open the repository only if the Hub will take that."""
    parameters = pipeline.unet.num_parameters()
    repository.validate(card_of_copy(origin, SavedModel.read(staging, parameters), repository.id))
    repository.open()
    there = repository.contents(parameters)
    card = card_of_copy(origin, SavedModel.read(staging, parameters), repository.id)
    if not repository.overwrite:
        card = _with_hub_licence(card, there)
    _write_card(staging, card)
    repository.check_replaceable(there, SavedModel.read(staging, parameters), card)
    return there


def _with_hub_licence(card: CardText, there: Contents) -> CardText:
    """A licence that was picked on the Hub's site holds until the model names its own."""
    if there.card and not any(key in card.metadata for key in LICENCE_KEYS):
        for key in LICENCE_KEYS:
            card = card.with_value(key, there.card.metadata.get(key))
    return card


def _write_card(staging: Path, card: CardText) -> None:
    """The config records what was pushed, so that a later push, from any machine, can tell what changed since."""
    (staging / README).write_bytes(str(card).encode())
    config = json.loads((staging / UNET_CONFIG).read_bytes())
    weights = checksum(staging / WEIGHTS) if (staging / WEIGHTS).exists() else None
    extras = {name: checksum(staging / name) for name in EXTRAS if (staging / name).exists()}
    config.setdefault(KEY, {})["published"] = {"card": card_digest(card), "weights": weights, "extras": extras}
    (staging / UNET_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
