"""Uploading a model and its card, and nothing else."""

import json
import os
import shlex
import tempfile
from pathlib import Path

from ..errors import InputError, RunError, flag, speaks_in_flags
from ..models.notes import KEY
from ..pipeline.loading import load_resolved, resolve_model
from ..pipeline.pipeline import DDPMPipeline
from ..runs.names import README, UNET_CONFIG, WEIGHTS
from ..runtime.storage import checksum
from .card import LICENCE_KEYS, SavedModel
from .card_text import CardText
from .export import card_of_copy, save_copy
from .grids import copying_of
from .origin import Origin
from .repository import Contents, Repository, card_digest


def push(
    model: str | os.PathLike,
    hub_model_id: str,
    private: bool = False,
    token: str | None = None,
    hub_overwrite: bool = False,
    allow_pickle: bool = False,
    allow_copies: bool = False,
) -> str:
    """Upload a model folder, run folder or checkpoint in one commit.

    Args:
        model: Anything that `load_pipeline` opens.
        hub_model_id: The repository, as `org/name`. It is created if need be.
        private: Require that it is private.
        token: Default: the one you logged in with.
        hub_overwrite: Replace an unrelated model there, or a card that was edited there.
        allow_pickle: As in `load_pipeline`.
        allow_copies: Publish it even if its run found that it repeats its training pictures.

    Returns:
        The repository's id.
    """
    location = resolve_model(model)
    return push_to(Repository(hub_model_id, private, token, hub_overwrite, allow_copies), location, allow_pickle)


def check_pushable(repository: Repository, pipeline: DDPMPipeline, origin: Origin | None) -> None:
    """All that a push checks, for a model that has yet to train. `origin` has its card, if it is resumed."""
    with tempfile.TemporaryDirectory() as name:
        for part in ("unet", "scheduler"):
            getattr(pipeline, part).save_config(Path(name, part))
        _prepare(repository, origin or Origin(None, None, None, [], None), Path(name), pipeline)


def push_to(repository: Repository, model: str | os.PathLike, allow_pickle: bool = False) -> str:
    """`model` is the very folder, or the Hub id, to load."""
    location = str(model)
    pipeline, origin = load_resolved(location, allow_pickle=allow_pickle), Origin.of(location)
    copying = copying_of(pipeline)
    if copying.get("is_copying") and not repository.allows_copies:
        raise InputError(
            f"this model repeats its training pictures ({copying['share']:.0%} of its samples are copies, and more "
            f"come close), so publishing it would publish them. If you mean to, pass {flag('allow_copies', True)}"
        )
    pipeline.set_progress_bar_config(disable=True)
    with tempfile.TemporaryDirectory() as name:
        staging = Path(name)
        save_copy(pipeline, origin, staging)
        there = _prepare(repository, origin, staging, pipeline)
        with repository.explained(RunError, failed_push(repository, model, allow_pickle)):
            repository.upload(staging, there)
    return repository.id


def failed_push(repository: Repository, model: str | os.PathLike, allow_pickle: bool = False) -> str:
    switches = {
        "private": repository.private,
        "hub_overwrite": repository.overwrite,
        "allow_pickle": allow_pickle,
        "allow_copies": repository.allows_copies,
    }
    given = [name for name, is_on in switches.items() if is_on]
    if speaks_in_flags():
        flags = ["--hub_private_repo" if name == "private" else f"--{name}" for name in given]
        retry = shlex.join(["ddpm-hf", "push", str(model), "--hub_model_id", repository.id, *flags])
    else:
        arguments = [repr(str(model)), repr(repository.id), *(f"{name}=True" for name in given)]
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
    config.setdefault(KEY, {})["published"] = {"card": card_digest(card), "weights": weights}
    (staging / UNET_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
