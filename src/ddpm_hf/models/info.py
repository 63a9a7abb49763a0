"""`ModelInfo`: what we save with a model beyond diffusers' own settings.

It sits in the network's config under one private key, which stock diffusers carries along without a warning.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any, Self, get_args, get_origin

from ..images import Encoding
from ..images.ranges import PLAIN
from .migrations import upgrade_notes
from .pairing import Pairing

KEY = "_ddpm_hf"
# A model whose training recorded no encoding read every deep integer as 16 bits.
UNRECORDED_RANGES = {PLAIN: (0.0, 255.0), "uint12": (0.0, 65535.0), "integer": (0.0, 65535.0), "float": (0.0, 1.0)}


@dataclass(frozen=True)
class PictureSet:
    """Pictures that a model may have learnt by heart, with enough to know them again."""

    count: int
    digest: str | None = None
    shape: list[int] | None = None
    center_crop: bool = False
    deep: bool = False
    was_copied: bool = False  # by a model that this one was trained from


@dataclass(frozen=True)
class Verdict:
    """The result of a check for copies."""

    share: float = 0.0  # of the samples that are copies
    chance: float = 0.0  # the same for training pictures, each left out in turn
    samples: int = 0
    is_copying: bool = False
    step: int | None = None
    checked: list[str | None] = field(default_factory=list)  # the digests of the sources that it compared with
    weights: str | None = None  # a hash; None in a verdict of release 0.2.0
    guide: str | None = None  # a hash of the guide and of any clusters
    is_inherited: bool = False  # by a student, from its teacher


@dataclass(frozen=True)
class Training:
    """How a model was trained. Its card is filled in from this, and both are published."""

    run: str | None = None  # the same command on the same inputs repeats it
    run_name: str | None = None  # the card's title until the model is pushed, and left out of a push
    recipe: str | None = None
    loss: str | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    flips: bool | None = None
    ema: bool | None = None
    hardware: str | None = None
    precision: str | None = None

    steps: int | None = None
    run_steps: int | None = None  # where the run went on to, if the model is an earlier state
    seconds: float | None = None
    held_out_loss: float | None = None
    finished: bool | None = None  # whether this is the run's last export

    dataset_id: str | None = None
    pictures: int | None = None
    withheld: str | None = None  # short hashes of the pictures that were held out of the training split
    data_digest: str | None = None  # of all the pictures, which release 0.2.0 stored in place of that
    center_crop: bool | None = None
    credit: str | None = None
    sources: list[PictureSet] = field(default_factory=list)
    copies: Verdict | None = None

    license: str | list[str] | None = None
    license_name: str | None = None
    license_link: str | None = None
    base_model: str | None = None
    base_model_id: str | None = None
    base_notices: str | None = None


@dataclass(frozen=True)
class AutoencoderInfo:
    id: str | None = None
    license: str | None = None
    picture_shape: list[int] | None = None


@dataclass(frozen=True)
class GuideInfo:
    steps: int
    scale: float
    fade: list[int] | None = None
    temperature: float = 1.0


@dataclass(frozen=True)
class StudentInfo:
    steps: int
    guidance: float = 1.0


@dataclass(frozen=True)
class Published:
    """Checksums of what was pushed, so that a later push from any machine can tell what has changed since."""

    card: str | None = None
    weights: str | None = None
    extras: dict[str, str] | None = None


@dataclass(frozen=True)
class ModelInfo:
    """What kind of model a network is, and its history. Every field is None for a model that is not ours."""

    class_names: list[str] | None = None
    no_class_trained: bool | None = None
    pairing: Pairing | None = None
    pictures: Encoding | None = None
    autoencoder: AutoencoderInfo | None = None
    guide: GuideInfo | None = None
    clusters: int | None = None  # how many
    student: StudentInfo | None = None
    training: Training | None = None
    published: Published | None = None

    @classmethod
    def of(cls, unet: Any) -> Self:
        return cls.from_config(unet.config)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return _build(cls, upgrade_notes(config.get(KEY) or {}))

    def to_notes(self) -> dict[str, Any]:
        """Return the value for `KEY`, without the fields that are None."""
        return asdict(self, dict_factory=lambda items: {name: value for name, value in items if value is not None})

    @property
    def history(self) -> Training:
        """`training`, with every field empty if there is none."""
        return self.training or Training()

    @property
    def encoding(self) -> Encoding:
        """How the model's training read its pictures."""
        unrecorded = Encoding(UNRECORDED_RANGES, resized=True, converted=True) if self.training else Encoding()
        return self.pictures or unrecorded


def update_info(unet: Any, **changes: Any) -> None:
    """Change fields of a network's `ModelInfo`. With none, this brings its config up to date."""
    notes = replace(ModelInfo.of(unet), **changes).to_notes()
    if notes or KEY in unet.config:
        unet.register_to_config(**{KEY: notes})


def update_training(unet: Any, **changes: Any) -> None:
    """Change fields of a network's `Training`."""
    update_info(unet, training=replace(ModelInfo.of(unet).history, **changes))


def _build(kind: Any, stored: Any) -> Any:
    """Turn stored JSON into the type `kind`. Keys that a later release added are left out."""
    if get_origin(kind) is list and isinstance(stored, list):
        return [_build(get_args(kind)[0], item) for item in stored]
    record = next(filter(is_dataclass, (kind, *get_args(kind))), None)
    if not isinstance(record, type) or not isinstance(stored, dict):
        return stored
    return record(**{spec.name: _build(spec.type, stored[spec.name]) for spec in fields(record) if spec.name in stored})
