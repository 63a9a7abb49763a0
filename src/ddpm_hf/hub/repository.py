"""A repository on the Hub: proving that we may write to it, and that a push would destroy nothing there."""

import glob
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import HfApi, get_session, get_token, hf_hub_download
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..errors import InputError, first_line, flag
from ..runs.names import INDEX, LICENCE_FILES, OPTIONAL_MODEL_FILES, README, SAMPLES, SCHEDULER_CONFIG, UNET_CONFIG
from ..runtime.storage import checksum
from .card import SavedModel, as_generated
from .card_text import CardText

# Weights of any kind, and the files that list their shards.
_WEIGHTS = re.compile(r".*\.(safetensors|bin|ckpt|pt|pth|msgpack|onnx|h5)(\.index(\.\w+)?\.json)?")
_OUR_WEIGHTS = re.compile(r"(unet/|guide/)?diffusion_(pytorch|flax)_model\b.*")
EXTRAS = (SAMPLES, *LICENCE_FILES)  # names that a repository's owner may use too


def card_digest(card: CardText) -> str:
    return xxhash.xxh3_64_hexdigest(str(card).encode(errors="replace"))


def find_token(token: str | None) -> str:
    """A token read from a file ends in a newline, and the HTTP library would quote it whole in its complaint."""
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
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the client, its HTTP library and the network each raise their own
            cause = " ".join((getattr(error, "server_message", None) or first_line(error)).split())
            # Not chained, since a traceback would show the cause as it was.
            raise kind(f"{message}: {cause.replace(str(self.token), '<token>')}") from None

    def validate(self, card: CardText) -> None:
        """The Hub checks a card's metadata, such as its licence, against its own lists."""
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
        with self.explained(InputError, f"cannot read {self.id} on the Hub"), tempfile.TemporaryDirectory() as folder:
            info = self.api.model_info(self.id)
            files = [sibling.rfilename for sibling in info.siblings or []]
            for name in {README, UNET_CONFIG, SCHEDULER_CONFIG, *EXTRAS}.intersection(files):
                hf_hub_download(self.id, name, revision=info.sha, local_dir=folder, token=self.token)
            card = _read_leniently(Path(folder, README)) if README in files else None
            model = SavedModel.read(Path(folder), parameters)
            return Contents(info.sha, files, model, card, _pushed_by_us(model, files, card))

    def check_replaceable(self, there: Contents, model: SavedModel, card: CardText) -> None:
        """Refuse to replace an unrelated model, or words that were written on the Hub."""
        if self.overwrite:
            return
        if there.has_model and not _is_related(there.model, model):
            raise InputError(
                f"{self.id} holds another model; choose another {flag('hub_model_id')}, "
                f"or replace it with {flag('hub_overwrite', True)}"
            )
        if there.card and _has_own_edits(there, there.card, card):
            raise InputError(
                f"the card of {self.id} was edited on the Hub; copy those edits into the model's own card, or "
                f"discard them with {flag('hub_overwrite', True)}"
            )

    def upload(self, staging: Path, there: Contents) -> None:
        """In one commit, which fails if the repository has changed since `there` was read."""
        stale = [
            name
            for name in there.files
            if (name in there.ours or _is_old_weights(name)) and not (staging / name).exists()
        ]
        self.api.upload_folder(
            repo_id=self.id,
            folder_path=staging,
            commit_message="Upload with ddpm-hf",
            delete_patterns=[glob.escape(name) for name in stale] or None,
            parent_commit=there.revision,
        )


def _read_leniently(path: Path) -> CardText:
    """A card that does not parse is all someone's own words."""
    try:
        return CardText.read(path)
    except InputError:
        return CardText("", path.read_text("utf-8", "replace"))


def _pushed_by_us(model: SavedModel, files: list[str], card: CardText | None) -> list[str]:
    published = model.note("published") or {}
    if not published and not model.training:
        return []
    if "extras" not in published:  # earlier releases kept no checksums, but their card shows their grid
        return [*OPTIONAL_MODEL_FILES, *[SAMPLES] * bool(card and f"![Samples]({SAMPLES})" in card.body)]
    extras = [
        name for name in EXTRAS if name in files and checksum(model.folder / name) == published["extras"].get(name)
    ]
    return [*OPTIONAL_MODEL_FILES, *extras]


def _is_old_weights(name: str) -> bool:
    """Whether it is some format or variant of the network's weights, which a loader might prefer to the new."""
    return bool(_OUR_WEIGHTS.fullmatch(name) or (name.startswith("unet/") and _WEIGHTS.fullmatch(name)))


def _is_related(theirs: SavedModel, ours: SavedModel) -> bool:
    """The same weights, or states of the same run."""
    weights = [(model.note("published") or {}).get("weights") for model in (theirs, ours)]
    if weights[0] and weights[0] == weights[1]:
        return True
    if "run" in theirs.training or "run" in ours.training:
        return theirs.training.get("run") == ours.training.get("run")
    return bool(theirs.training) and _outline(theirs) == _outline(ours)


def _outline(model: SavedModel) -> list[Any]:
    """All that tells apart the runs of earlier releases, which have no id."""
    network = {key: value for key, value in model.unet.items() if not key.startswith("_")}
    return [network, *map(model.training.get, ("dataset_id", "pictures", "recipe", "optimizer", "loss"))]


def _has_own_edits(there: Contents, theirs: CardText, ours: CardText) -> bool:
    pushed = (there.model.note("published") or {}).get("card")
    if card_digest(theirs) in (pushed, card_digest(ours)):
        return False
    generated = as_generated(theirs, there.model) or CardText("", "")
    words = theirs.lines_beyond(generated)
    values = {key: value for key, value in theirs.metadata.items() if value != generated.metadata.get(key)}
    if pushed and not words and not values:
        return True  # something was deleted
    if not pushed:  # an earlier release pushed the scores
        values.pop("model-index", None)
    is_copied = not theirs.lines_beyond(generated, ours) and all(ours.metadata.get(k) == v for k, v in values.items())
    return not is_copied
