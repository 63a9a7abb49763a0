"""The model card, filled in from what the saved model itself records."""

import json
import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any, Self

import jinja2
import yaml
from safetensors import SafetensorError, safe_open

from ..images.ranges import describe_ranges
from ..images.reading import MODES
from ..models.classes import has_positions
from ..models.info import KEY
from ..models.pairing import Pairing
from ..runs.names import SAMPLES, SCHEDULER_CONFIG, UNET_CONFIG, WEIGHTS
from ..unet import as_pair
from .card_text import CardText

logger = logging.getLogger(__name__)

TASK = "unconditional-image-generation"
UNTITLED = "Diffusion model"
SNIPPET_STEPS = 20
COLOURS = {1: "grey", 3: "colour", 4: "colour and alpha"}
_PREDICTS_MEAN = "it predicts the posterior mean"
_IS_CONDITIONAL = "it is class-conditional"
_SNIPPET = re.compile(r'(?m)^(pipe = \w+\.from_pretrained\()"([\w./-]+)"\)')
LICENCE_KEYS = ("license", "license_name", "license_link")


def as_text(value: object) -> str:
    """One line in which nothing is read as Markdown or HTML."""
    line = " ".join(str(value).encode(errors="replace").decode().split())
    # An underscore inside a word, as in most names, starts no emphasis.
    line = re.sub(r"[\\`*\[\]|~$#!{}]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line.replace("&", "&amp;"))
    return line.replace("<", "&lt;").replace(">", "&gt;")


def _as_number(value: object, style: str = ",", unit: int = 1) -> str:
    """Another model's config may hold anything where a number belongs."""
    return format(value / unit if unit > 1 else value, style) if isinstance(value, Real) else as_text(value)


@dataclass(frozen=True)
class SavedModel:
    """What a card says of a model, as its folder has it. Someone else's layout gives empty configs."""

    folder: Path
    unet: dict[str, Any]
    scheduler: dict[str, Any]
    parameters: int
    has_samples: bool

    @classmethod
    def read(cls, folder: Path, parameters: int = 0) -> Self:
        """`parameters` is the count to assume where the weights are not at hand."""
        configs: list[dict[str, Any]] = [{}, {}]
        with suppress(OSError, ValueError, TypeError):
            configs = [dict(json.loads((folder / name).read_bytes())) for name in (UNET_CONFIG, SCHEDULER_CONFIG)]
        with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS, "np") as weights:
            parameters = sum(math.prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
        return cls(folder, configs[0], configs[1], parameters, (folder / SAMPLES).is_file())

    def with_samples(self) -> Self:
        return replace(self, has_samples=True)

    def note(self, name: str) -> Any:
        return self.unet.get(KEY, {}).get(name)

    @property
    def training(self) -> dict[str, Any]:
        return self.note("training") or {}


def render_card(
    model: SavedModel,
    repo_id: str | None = None,
    title: str | None = None,
    before_loop: bool = False,
    whole_chain: bool = False,
) -> CardText:
    """The last two arguments give a card as earlier releases wrote it, so that its owner's edits can be told apart.

    With `before_loop` a conditional model has no loop for stock diffusers. With `whole_chain` a snippet takes all
    T steps.
    """
    training = model.training
    classes = [str(name) for name in model.note("class_names") or range(model.unet.get("num_class_embeds") or 0)]
    copies = training.get("copies", {})
    checked = copies.get("checked", [])
    metadata = {
        "base_model": training.get("base_model_id"),
        "datasets": training.get("dataset_id") and [training["dataset_id"]],
        "library_name": "diffusers",
        **{key: _on_one_line(training.get(key)) for key in LICENCE_KEYS},
        "pipeline_tag": TASK,
        "tags": ["diffusers", "ddpm", "ddpm-hf"],
    }
    body = _template().render(
        title=title or (repo_id or UNTITLED).rpartition("/")[2],
        repo_id=repo_id or ".",
        value_range=describe_ranges((model.note("pictures") or {}).get("ranges", {})),
        has_samples=model.has_samples,
        classes=classes,
        has_positions=before_loop or has_positions(classes),
        needs_plugin=_PREDICTS_MEAN
        if model.scheduler.get("prediction_type") == "mu"
        else before_loop and _IS_CONDITIONAL,
        parameters=model.parameters,
        scheduler=model.scheduler,
        **_pictures(model),
        **_sampling(model, whole_chain),
        training=training,
        is_unchecked=any(source.get("digest") not in checked for source in training.get("sources", [])),
        notices=str(training.get("base_notices") or "").splitlines(),
    )
    header = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)
    return CardText(header, "\n" + body)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ddpm_hf", "hub"), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"text": as_text, "number": _as_number}
    return environment.get_template("card.md.jinja")


def _pictures(model: SavedModel) -> dict[str, Any]:
    """What the model takes and makes. All that goes into the snippet is a whole number, or one of our own words."""
    sample_size = [_whole(side) for side in as_pair(model.unet.get("sample_size"))]
    autoencoder = model.note("autoencoder") or {}
    shape = autoencoder.get("picture_shape") or (model.unet.get("in_channels", 3), *sample_size)
    channels, height, width = map(_whole, shape)
    pairing = None
    if note := model.note("pairing"):
        depth, rows, columns = map(_whole, Pairing(**note).shape((height, width)))
        pairing = {"height": rows, "width": columns, "colours": COLOURS.get(depth), "mode": MODES.get(depth)}
        channels -= depth
    return {
        "channels": channels,
        "colours": COLOURS.get(channels, f"{channels}-channel"),
        "height": height,
        "width": width,
        "sample_size": sample_size,
        "autoencoder": autoencoder,
        "pairing": pairing,
    }


def _sampling(model: SavedModel, whole_chain: bool) -> dict[str, Any]:
    """How the snippet samples: in a student's own steps, or on DPM-Solver++ where that knows the schedule."""
    scheduler, student = model.scheduler, model.note("student")
    guide = model.note("guide") or {}
    scale = guide.get("scale")
    timesteps = int(scheduler.get("num_train_timesteps", 1000))
    is_linear = scheduler.get("beta_schedule") in ("linear", "scaled_linear")
    solves = (
        is_linear
        and timesteps > SNIPPET_STEPS
        and not (student or whole_chain or scheduler.get("rescale_betas_zero_snr"))
    )
    return {
        "student": student,
        "timesteps": timesteps,
        "solves": solves,
        "guide": guide and {"steps": guide.get("steps"), "scale": scale if isinstance(scale, Real) else 1},
        "steps": _whole(student.get("steps")) if student else SNIPPET_STEPS if solves else timesteps,
        "learns_variance": str(scheduler.get("variance_type")).startswith("learned"),
    }


def _whole(value: object) -> int:
    return value if isinstance(value, int) else 0


def _on_one_line(value: Any) -> Any:
    return " ".join(value.split()) if isinstance(value, str) else value


def address_of(card: CardText) -> str | None:
    """The repository that our snippet in a card loads."""
    match = _SNIPPET.search(card.body)
    return match[2] if match and match[2] != "." else None


def as_generated(card: CardText, model: SavedModel) -> CardText | None:
    """What `card` said before its owner changed it; None if it did not come from us."""
    if not model.unet:
        return None
    # Earlier releases, whose runs have no id, took the title from the folder.
    name = model.folder.resolve().name
    is_named_locally = "run" not in model.training and f"# {as_text(name)}" in card.body.split("\n")
    before_loop = f"because {_IS_CONDITIONAL}." in card.body
    whole_chain = "DPMSolverMultistepScheduler" not in card.body
    generated = render_card(model, address_of(card), name if is_named_locally else None, before_loop, whole_chain)
    shared = set(card.body.split("\n")).intersection(generated.body.split("\n"))
    return generated if any(len(line.split()) > 5 for line in shared) else None


def update_card(card: CardText, old: SavedModel, new: SavedModel, repo_id: str | None) -> CardText:
    """`card`, which describes `old`, for `new`. All that its owner wrote stays."""
    generated, wanted = as_generated(card, old), render_card(new, repo_id)
    card = _without_local_names(card, old)
    if generated is None:
        return card
    card = card.merge(generated, wanted)
    # The snippet may be an earlier release's, or its owner's, and must still load this model.
    card = replace(card, body=_SNIPPET.sub(lambda match: f'{match[1]}"{repo_id or "."}")', card.body, count=1))
    if generated.metadata.get("license") != wanted.metadata.get("license") != card.metadata.get("license"):
        logger.warning("The card keeps the licence that you wrote into it, %s", card.metadata.get("license"))
    return card


def _without_local_names(card: CardText, model: SavedModel) -> CardText:
    """Earlier releases named scores after the model's folder and the data's."""
    index = card.metadata.get("model-index")
    if not model.training or "run" in model.training or not index:
        return card
    for entry in index:
        entry["name"] = UNTITLED if entry.get("name") == model.folder.resolve().name else entry.get("name")
        for result in entry.get("results", []):
            data = result.get("dataset", {})
            if any(map(_is_our_score, result.get("metrics", []))) and "/" not in str(data.get("type")):
                data |= {} if data.get("type") == "local" else {"type": "local", "name": "local pictures"}
    return card.with_value("model-index", index)


def _is_our_score(metric: dict[str, Any]) -> bool:
    return str(metric.get("name")).startswith(f"{metric.get('type')} (")


def with_score(card: CardText, data: dict[str, str], metric: str, method: str, value: float) -> CardText:
    """Record a score in the card's `model-index`, in place of an earlier one of ours on the same data."""
    index = card.metadata.get("model-index") or [{"name": UNTITLED}]
    results = index[0].setdefault("results", [])
    result = next((result for result in results if result.get("dataset") == data), None)
    if result is None:
        result = {"task": {"type": TASK}, "dataset": data, "metrics": []}
        results.append(result)
    others = [entry for entry in result["metrics"] if entry.get("type") != metric or not _is_our_score(entry)]
    result["metrics"] = [*others, {"type": metric, "name": f"{metric} ({method})", "value": value}]
    return card.with_value("model-index", index)


def without_our_scores(card: CardText) -> CardText:
    """They were measured on other weights."""
    index = card.metadata.get("model-index") or []
    for entry in index:
        for result in entry.get("results", []):
            result["metrics"] = [metric for metric in result.get("metrics", []) if not _is_our_score(metric)]
        entry["results"] = [result for result in entry.get("results", []) if result["metrics"]]
    return card.with_value("model-index", [entry for entry in index if entry["results"]] or None)
