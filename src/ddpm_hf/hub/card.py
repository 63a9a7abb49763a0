"""The model card: one marked block that we fill in from the saved model, in a file that is otherwise its owner's."""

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
import xxhash
import yaml
from safetensors import SafetensorError, safe_open

from ..config.options import LUMA
from ..errors import InputError
from ..images.ranges import band_ranges, describe_ranges
from ..images.reading import ID_COLOURS, MODES
from ..models.classes import has_positions
from ..models.info import ModelInfo
from ..models.pairing import UPSCALING_STEPS, side_step
from ..runs.names import SAMPLES, SCHEDULER_CONFIG, UNET_CONFIG, WEIGHTS
from ..unet import as_pair

logger = logging.getLogger(__name__)

TASK = "unconditional-image-generation"
UNTITLED = "Diffusion model"
SNIPPET_STEPS = 20
COLOURS = {1: "grey", 3: "colour", 4: "colour and alpha"}
LICENCE_KEYS = ("license", "license_name", "license_link")

_NEWLINE = r"(?:\r\n|\r|\n)"
_LINE_START = r"(?<![^\r\n])"
_PARTS = re.compile(rf"(\ufeff?)(?:(\s*---[ \t]*{_NEWLINE})(.*?){_LINE_START}(---[ \t]*(?:{_NEWLINE}|\Z)))?(.*)", re.S)
# A marker starts its line. The template escapes or indents all text from elsewhere, so that never forms one.
_MARKER = _LINE_START + "<!-- ddpm-hf: "
_BLOCK = re.compile(rf"{_MARKER}begin (?P<checksum>\w+) -->(?P<text>(?:(?!{_MARKER}).)*){_MARKER}end -->", re.S)


@dataclass(frozen=True)
class CardText:
    """A card's file, in parts that join to exactly its bytes.

    A block is ours only if its text matches the checksum in its first marker. All other text is the owner's.
    """

    bom: str = ""
    opening: str = ""
    header: str = ""  # the YAML between the two lines of dashes
    closing: str = ""
    body: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*_PARTS.findall(text)[0])

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a card, and refuse one that is not UTF-8 or whose header is not a YAML mapping."""
        try:
            card = cls.parse(path.read_bytes().decode())
            card.metadata  # noqa: B018
        except UnicodeError:
            raise InputError(f"the card {path} is not UTF-8 text; save it as that") from None
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise InputError(f"the metadata at the top of {path} is not valid: {_on_one_line(str(error))}") from None
        return card

    def __str__(self) -> str:
        """Return the card as it is pushed: with LF line ends, and with no BOM to hide the header from the Hub."""
        return re.sub(_NEWLINE, "\n", f"---\n{self.header}---\n{self.body}" if self.header else self.body)

    def encode(self) -> bytes:
        """Return the card as it is saved."""
        return (self.bom + self.opening + self.header + self.closing + self.body).encode()

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(yaml.safe_load(self.header) or {})

    @property
    def newline(self) -> str:
        first = re.search(_NEWLINE, self.opening + self.body)
        return first[0] if first else "\n"

    @property
    def own_text(self) -> str:
        """The body without our block."""
        return _BLOCK.sub(lambda block: "" if _is_intact(block) else block[0], self.body)

    @property
    def repo_id(self) -> str | None:
        """The repository that the snippet in our block loads."""
        blocks = "".join(block["text"] for block in _BLOCK.finditer(self.body) if _is_intact(block))
        match = re.search(r'(?m)^pipe = \w+\.from_pretrained\("([\w./-]+)"\)', blocks)
        return match[1] if match and match[1] != "." else None

    def with_value(self, key: str, value: Any) -> Self:
        """Set a key of the header, or remove it with None. Only its own lines change, and their comments stay."""
        if self.metadata.get(key) == value:
            return self
        tree = yaml.compose(self.header)
        if isinstance(tree, yaml.MappingNode) and tree.flow_style:
            return replace(self, header=self._as_yaml(self.metadata)).with_value(key, value)
        lines = self.header.splitlines(keepends=True)
        starts = {name.value: name.start_mark.line for name, _ in tree.value} if tree else {}
        start = starts.get(key, len(lines))
        end = min((line for line in starts.values() if line > start), default=len(lines))
        comments = [match[1] for line in lines[start:end] if (match := re.search(r"(?s)(?:^|\s)(#.*)", line))]
        written = "" if value is None else self._as_yaml({key: value})
        header = "".join([*lines[:start], written, *comments, *lines[end:]])
        dashes = "---" + self.newline
        return replace(self, opening=self.opening or dashes, header=header, closing=self.closing or dashes)

    def with_block(self, text: str) -> Self:
        """Put `text` in our block. A card that has none gains one at its end, and further copies of it are dropped."""
        block = f"<!-- ddpm-hf: begin {_checksum(text)} -->\n{text}\n<!-- ddpm-hf: end -->".replace("\n", self.newline)
        if self.own_text != self.body:
            blocks = iter([block])
            body = _BLOCK.sub(lambda old: next(blocks, "") if _is_intact(old) else old[0], self.body)
            return replace(self, body=body)
        if re.search(_MARKER, self.body):
            logger.warning(
                "The card's marked block was edited, so it is kept as your text and a new one follows it. "
                "Move your words out of the old block, and delete the rest of it"
            )
        gap = self.newline * (1 if (self.closing + self.body).endswith(self.newline) else 2)
        return replace(self, body=self.body + gap + block + self.newline)

    def _as_yaml(self, values: dict[str, Any]) -> str:
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, line_break=self.newline)


def _checksum(text: str) -> str:
    """Hash a block's words. Editors change line ends, pad tables and lengthen their rules, which is no edit."""
    return xxhash.xxh32_hexdigest(re.sub(r"\s|(?<=-)-", "", text).encode(errors="replace"))


def _is_intact(block: re.Match[str]) -> bool:
    return _checksum(block["text"]) == block["checksum"]


@dataclass(frozen=True)
class SavedModel:
    """A model as its folder describes it. Someone else's layout gives empty configs."""

    info: ModelInfo
    unet: dict[str, Any]
    scheduler: dict[str, Any]
    parameters: int
    has_samples: bool

    @classmethod
    def read(cls, folder: Path, parameters: int = 0) -> Self:
        """Read the model in `folder`. `parameters` is the count to assume where the weights are not there."""
        info, unet, scheduler = ModelInfo(), {}, {}
        with suppress(OSError, ValueError, TypeError, AttributeError):
            texts = [(folder / name).read_bytes() for name in (UNET_CONFIG, SCHEDULER_CONFIG)]
            unet, scheduler = (dict(json.loads(text)) for text in texts)
            info = ModelInfo.from_config(unet)
        with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS, "np") as weights:
            parameters = sum(math.prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
        return cls(info, unet, scheduler, parameters, (folder / SAMPLES).is_file())


def render_card(model: SavedModel, repo_id: str | None = None) -> CardText:
    """Write a new card. Its snippet loads `repo_id`, or else the current folder."""
    card = CardText()
    for key, value in _metadata(model.info).items():
        card = card.with_value(key, value)
    return card.with_block(_render_block(model, repo_id))


def update_card(card: CardText, old: ModelInfo, new: SavedModel, repo_id: str | None) -> CardText:
    """Make the card of `old` describe `new`: rewrite our block, and the metadata that the owner has not changed."""
    before, after = _metadata(old), _metadata(new.info)
    for key, value in after.items():
        if card.metadata.get(key) == before[key]:
            card = card.with_value(key, value)
    if before["license"] != after["license"] != card.metadata.get("license"):
        logger.warning("The card keeps the licence that you wrote into it, %s", card.metadata.get("license"))
    return card.with_block(_render_block(new, repo_id))


def _metadata(info: ModelInfo) -> dict[str, Any]:
    """Return the header's keys that we fill in, with None for those that this model lacks."""
    training = info.history
    return {
        "base_model": training.base_model_id,
        "datasets": [training.dataset_id] if training.dataset_id else None,
        "library_name": "diffusers",
        **{key: _on_one_line(getattr(training, key)) or None for key in LICENCE_KEYS},
        "pipeline_tag": TASK,
        "tags": ["diffusers", "ddpm", "ddpm-hf"],
    }


def _render_block(model: SavedModel, repo_id: str | None) -> str:
    info, training = model.info, model.info.history
    classes = [str(name) for name in info.class_names or range(model.unet.get("num_class_embeds") or 0)]
    checked = training.copies.checked if training.copies else []
    return _template().render(
        title=repo_id.rpartition("/")[2] if repo_id else training.run_name or UNTITLED,
        repo_id=repo_id or ".",
        model=model,
        value_range=describe_ranges(info.pictures.ranges if info.pictures else {}),
        classes=classes,
        has_positions=has_positions(classes),
        is_unchecked=any(source.digest not in checked for source in training.sources),
        notices=str(training.base_notices or "").splitlines(),
        **_shapes(model),
        **_sampling(model),
    )


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("ddpm_hf", "hub")
    environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _as_text, "number": _as_number}
    return environment.get_template("card.md.jinja")


def _shapes(model: SavedModel) -> dict[str, Any]:
    """Return what the model takes and makes. All that goes into the snippet is a whole number, or a word of ours."""
    info = model.info
    sample_size = [_whole(side) for side in as_pair(model.unet.get("sample_size"))]
    shape = info.autoencoder.picture_shape if info.autoencoder else None
    channels, height, width = map(_whole, shape or (model.unet.get("in_channels", 3), *sample_size))
    pairing: dict[str, Any] | None = None
    if info.pairing:
        depth, rows, columns = map(_whole, info.pairing.shape((height, width)))
        pairing = {"height": rows, "width": columns, "colours": COLOURS.get(depth), "mode": MODES.get(depth)}
        factor = max(1, _whole(info.pairing.factor))
        step = side_step(factor, len(model.unet.get("block_out_channels", [0])))
        pairing |= {"factor": factor, "step": step, "gain": info.pairing.gain and float(info.pairing.gain)}
        pairing |= {"colours_grey": info.pairing.kind == "grey", "is_map": bool(info.pairing.map)}
        pairing |= {"id_colours": info.pairing.map == "ids" and list(ID_COLOURS), "luma": list(LUMA)}
        channels -= depth
    return {
        "channels": channels,
        "colours": f"{channels}-band" if info.encoding.has_bands else COLOURS.get(channels, f"{channels}-channel"),
        "bands": [[float(low), float(high)] for low, high in band_ranges(info.encoding.ranges)],
        "height": height,
        "width": width,
        "sample_size": sample_size,
        "pairing": pairing,
    }


def _sampling(model: SavedModel) -> dict[str, Any]:
    """Return how the snippet samples: in a student's own steps, or on DPM-Solver++ where that knows the schedule."""
    scheduler, student, guide = model.scheduler, model.info.student, model.info.guide
    timesteps = int(scheduler.get("num_train_timesteps", 1000))
    is_linear = scheduler.get("beta_schedule") in ("linear", "scaled_linear")
    upscales = model.info.pairing is not None and model.info.pairing.upscales and not student
    is_usual = not (student or upscales or scheduler.get("rescale_betas_zero_snr"))
    solves = is_usual and is_linear and timesteps > SNIPPET_STEPS
    steps = UPSCALING_STEPS if upscales else SNIPPET_STEPS if solves else timesteps
    return {
        "timesteps": timesteps,
        "solves": solves,
        "guide_scale": guide.scale if guide and isinstance(guide.scale, Real) else 1,
        "temperature": guide.temperature if guide and isinstance(guide.temperature, Real) else 1,
        "fade": [_whole(t) for t in guide.fade] if guide and isinstance(guide.fade, list) else None,
        "steps": _whole(student.steps) if student else min(steps, timesteps),
        "upscales": upscales,
        "learns_variance": str(scheduler.get("variance_type")).startswith("learned"),
        "needs_plugin": scheduler.get("prediction_type") == "mu",
    }


def _as_text(value: object) -> str:
    """Return one line in which nothing is read as Markdown or HTML."""
    line = _on_one_line("" if value is None else str(value).encode(errors="replace").decode())
    # An underscore inside a word, as in most names, starts no emphasis.
    line = re.sub(r"[\\`*\[\]|~$#!{}]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line.replace("&", "&amp;"))
    return line.replace("<", "&lt;").replace(">", "&gt;")


def _as_number(value: object, style: str = ",", unit: int = 1) -> str:
    """Format a number. Another model's config may hold anything where one belongs."""
    return format(value / unit if unit > 1 else value, style) if isinstance(value, Real) else _as_text(value)


def _whole(value: object) -> int:
    return value if isinstance(value, int) else 0


def _on_one_line(value: Any) -> Any:
    return " ".join(value.split()) if isinstance(value, str) else value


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
    """Drop the scores that `with_score` recorded, for a card whose weights have changed."""
    index = card.metadata.get("model-index") or []
    for entry in index:
        for result in entry.get("results", []):
            result["metrics"] = [metric for metric in result.get("metrics", []) if not _is_our_score(metric)]
        entry["results"] = [result for result in entry.get("results", []) if result["metrics"]]
    return card.with_value("model-index", [entry for entry in index if entry["results"]] or None)
