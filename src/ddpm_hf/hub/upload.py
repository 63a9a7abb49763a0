"""Pushing a model and its card to the Hub, in one commit that destroys nothing of anyone else's."""

import glob
import json
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import HfApi, get_session, get_token
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..config.data import DataConfig
from ..errors import InputError, RunError, flag, server_reason, speaks_in_flags
from ..evaluation.guard import check_against
from ..models.info import KEY, ModelInfo, Published
from ..models.verdict import check_publishable, copying_error
from ..pipeline.loading import load_resolved, resolve_model
from ..pipeline.pipeline import DDPMPipeline
from ..runs.names import (
    INDEX,
    LICENCE_FILES,
    OPTIONAL_MODEL_FILES,
    README,
    SAMPLES,
    SCHEDULER_CONFIG,
    UNET_CONFIG,
    WEIGHTS,
)
from ..runtime.storage import checksum
from .card import LICENCE_KEYS, CardText, SavedModel, render_card
from .export import Origin, card_of_copy, save_copy

# Weights of any kind, and the files that list their shards.
_WEIGHTS = re.compile(r".*\.(safetensors|bin|ckpt|pt|pth|msgpack|onnx|h5)(\.index(\.\w+)?\.json)?")
_OUR_WEIGHTS = re.compile(r"(unet/|guide/)?diffusion_(pytorch|flax)_model\b.*")
_EXTRAS = (SAMPLES, *LICENCE_FILES)  # names that a repository's owner may use too


def _card_digest(card: CardText) -> str:
    return xxhash.xxh3_64_hexdigest(str(card).encode(errors="replace"))


def find_token(token: str | None) -> str:
    """Return the token to push with. One with a line break is refused here, since the HTTP library would quote it."""
    token = (token or "").strip() or get_token()
    if not token:
        raise InputError("pushing needs a Hub token: run `hf auth login`, or set HF_TOKEN")
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError("the Hub token has a space, a line break or an unusual character in it; copy it again")
    return token


@dataclass(frozen=True)
class Contents:
    """What a repository holds at one revision."""

    revision: str | None
    files: list[str]
    model: SavedModel
    card: CardText | None
    ours: list[str]  # the files that an earlier push brought, and that not every model has

    @property
    def has_model(self) -> bool:
        return INDEX in self.files or any(map(_WEIGHTS.fullmatch, self.files))


@dataclass
class Repository:
    """A model repository on the Hub, and what a push to it is allowed to do."""

    id: str
    private: bool = False
    token: str | None = field(default=None, repr=False)
    overwrite: bool = False
    allows_copies: bool = False

    def __post_init__(self) -> None:
        self.token = find_token(self.token)
        self.api = HfApi(token=self.token)

    @contextmanager
    def explained(self, kind: type[Exception], message: str) -> Iterator[None]:
        """Raise any error of the block as a `kind` that starts with `message` and never shows the token."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the client, its HTTP library and the network each raise their own
            cause = server_reason(error)
            # Not chained, since a traceback would show the cause as it was.
            raise kind(f"{message}: {cause.replace(str(self.token), '<token>')}") from None

    def validate(self, card: CardText) -> None:
        """Have the Hub check a card's metadata, such as its licence. `ModelCard.validate` would send no token."""
        with self.explained(InputError, "cannot check the card with the Hub"):
            response = get_session().post(
                f"{self.api.endpoint}/api/validate-yaml",
                json={"content": str(card), "repoType": "model"},
                headers=build_hf_headers(token=self.token),
            )
            if response.status_code == 400:
                reasons = "; ".join(str(error.get("message")) for error in response.json().get("errors", []))
                raise InputError(f"the Hub refuses the card's metadata: {' '.join((reasons or response.text).split())}")
            hf_raise_for_status(response)

    def open(self) -> None:
        """Prove that we may write to it, creating it if need be. Afterwards `id` has its namespace."""
        with self.explained(InputError, f"cannot write to {self.id} on the Hub; check the name and the token"):
            self.id = self.api.create_repo(self.id, private=self.private or None, exist_ok=True).repo_id
            self.api.auth_check(self.id, write=True)  # creating "succeeds" for any repository that can be read
            if self.private and not self.api.model_info(self.id).private:
                raise InputError(f"{self.id} exists and is public, but was asked to be private; choose another name")

    def contents(self, parameters: int) -> Contents:
        """Read what the repository holds. Its weights are not fetched, and are taken to have `parameters`."""
        with self.explained(InputError, f"cannot read {self.id} on the Hub"), tempfile.TemporaryDirectory() as folder:
            revision = self.api.model_info(self.id).sha
            files = self.api.list_repo_files(self.id, revision=revision)
            for name in {README, UNET_CONFIG, SCHEDULER_CONFIG, *_EXTRAS}.intersection(files):
                self.api.hf_hub_download(self.id, name, revision=revision, local_dir=folder)
            card = _read_leniently(Path(folder, README)) if README in files else None
            model = SavedModel.read(Path(folder), parameters)
            return Contents(revision, files, model, card, _pushed_by_us(Path(folder), model.info, card))

    def check_replaceable(self, there: Contents, model: SavedModel, card: CardText) -> None:
        """Refuse to replace an unrelated model, or words that were written on the Hub."""
        if self.overwrite:
            return
        if there.has_model and not _is_related(there.model, model):
            raise InputError(
                f"{self.id} holds another model; choose another {flag('hub_model_id')}, "
                f"or replace it with {flag('hub_overwrite', True)}"
            )
        if there.card and _has_own_edits(there.card, there.model, card, self.id):
            raise InputError(
                f"the card of {self.id} was edited on the Hub; copy those edits into the model's own card, or "
                f"discard them with {flag('hub_overwrite', True)}"
            )

    def upload(self, staging: Path, there: Contents) -> None:
        """Upload `staging` in one commit, which fails if the repository has changed since `there` was read."""
        stale = [name for name in there.files if name in there.ours or _is_old_weights(name)]
        self.api.upload_folder(
            repo_id=self.id,
            folder_path=staging,
            commit_message="Upload with ddpm-hf",
            delete_patterns=[glob.escape(name) for name in stale if not (staging / name).exists()] or None,
            parent_commit=there.revision,
        )


def _read_leniently(path: Path) -> CardText:
    """Read a card from the Hub. One that does not parse is all someone's own words."""
    try:
        return CardText.read(path)
    except InputError:
        return CardText(body=path.read_text("utf-8", "replace"))


def _pushed_by_us(folder: Path, info: ModelInfo, card: CardText | None) -> list[str]:
    """Return the optional files that an earlier push of ours brought. `folder` has the repository's small files."""
    if not info.published and not info.training:
        return []
    checksums = info.published.extras if info.published else None
    if checksums is None:  # earlier releases kept none, but their card shows their grid
        return [
            *OPTIONAL_MODEL_FILES,
            *[SAMPLES] * bool(card and f"![Samples]({SAMPLES})" in card.body),
        ]
    return [
        *OPTIONAL_MODEL_FILES,
        *(name for name, found in _extras(folder).items() if found == checksums.get(name)),
    ]


def _extras(folder: Path) -> dict[str, str]:
    return {name: checksum(folder / name) for name in _EXTRAS if (folder / name).is_file()}


def _is_old_weights(name: str) -> bool:
    """Tell whether a file is some format or variant of the weights, which a loader might prefer to the new."""
    return bool(_OUR_WEIGHTS.fullmatch(name) or (name.startswith("unet/") and _WEIGHTS.fullmatch(name)))


def _is_related(theirs: SavedModel, ours: SavedModel) -> bool:
    """Tell whether two models have the same weights, or are states of the same run."""
    weights = [model.info.published and model.info.published.weights for model in (theirs, ours)]
    if weights[0] and weights[0] == weights[1]:
        return True
    return theirs.info.training is not None and _run_identity(theirs) == _run_identity(ours)


def _run_identity(model: SavedModel) -> object:
    """Return the id of a model's run. Release 0.1.0 gave none, so its runs are told apart by their settings."""
    training = model.info.history
    network = {key: value for key, value in model.unet.items() if not key.startswith("_")}
    settings = (training.dataset_id, training.pictures, training.recipe, training.optimizer, training.loss)
    return training.run or (network, settings)


def _has_own_edits(theirs: CardText, model: SavedModel, ours: CardText, repo_id: str) -> bool:
    """Tell whether the card of the `model` on the Hub has changes that the card to be pushed lacks."""
    pushed = model.info.published and model.info.published.card
    if _card_digest(theirs) in (pushed, _card_digest(ours)):
        return False
    generated = render_card(model, repo_id) if model.unet else CardText()
    words = _lines(theirs.own_text) - _lines(generated.body)
    values = {key: value for key, value in theirs.metadata.items() if value != generated.metadata.get(key)}
    if pushed and not words and not values:
        return True  # something was deleted
    if not pushed:  # release 0.1.0 pushed scores, and no digest of its card
        values.pop("model-index", None)
    return not words <= _lines(ours.body) or any(ours.metadata.get(key) != value for key, value in values.items())


def _lines(text: str) -> set[str]:
    return {" ".join(line.split()) for line in text.splitlines()} - {""}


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
    repository = Repository(hub_model_id, private, token, hub_overwrite, allow_copies)
    return push_to(repository, location, allow_pickle, data, dataset)


def check_pushable(repository: Repository, pipeline: DDPMPipeline, origin: Origin | None) -> None:
    """Make all the checks of a push for a model that has yet to train. `origin` has its card, if it is resumed."""
    with tempfile.TemporaryDirectory() as name:
        for part in ("unet", "scheduler"):
            getattr(pipeline, part).save_config(Path(name, part))
        _prepare(repository, origin or Origin(), Path(name), pipeline)


def push_to(
    repository: Repository,
    model: str | os.PathLike,
    allow_pickle: bool = False,
    data: dict[str, Any] | None = None,
    dataset: Any = None,
) -> str:
    """Push exactly the folder or the Hub id `model`, and return the repository's id."""
    location = str(model)
    pipeline, origin = load_resolved(location, allow_pickle=allow_pickle), Origin.of(location)
    pipeline.set_progress_bar_config(disable=True)
    check = None
    if data or dataset is not None:
        check, verdict = check_against(pipeline, DataConfig(**data or {}), dataset)
        if verdict.is_copying and not repository.allows_copies:
            raise copying_error(verdict)
    if not repository.allows_copies:
        check_publishable(pipeline)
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
    """Return the start of an error's message, with the command that retries the push."""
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
    model, asked_id = SavedModel.read(staging, pipeline.unet.num_parameters()), repository.id
    card = card_of_copy(origin, model, asked_id)
    repository.validate(card)
    repository.open()
    if repository.id != asked_id:
        card = card_of_copy(origin, model, repository.id)
    there = repository.contents(model.parameters)
    # A licence that was picked on the Hub's site holds until the model names its own.
    if there.card and not repository.overwrite and not any(key in card.metadata for key in LICENCE_KEYS):
        for key in LICENCE_KEYS:
            card = card.with_value(key, there.card.metadata.get(key))
    (staging / README).write_bytes(str(card).encode())
    weights = checksum(staging / WEIGHTS) if (staging / WEIGHTS).exists() else None
    training = model.info.training and replace(model.info.training, run_name=None)
    info = replace(model.info, training=training, published=Published(_card_digest(card), weights, _extras(staging)))
    (staging / UNET_CONFIG).write_text(json.dumps(model.unet | {KEY: info.to_notes()}, indent=2, sort_keys=True) + "\n")
    repository.check_replaceable(there, replace(model, info=info), card)
    return there
