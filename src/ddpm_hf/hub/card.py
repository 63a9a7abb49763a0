"""The model card, filled in from what the model itself records."""

import json
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import ModelCardData, metadata_load, metadata_save

from ..notes import read_note
from ..pipeline import DDPMPipeline
from ..storage import RUN_MARKER

CARD, SAMPLES = "README.md", "samples.png"
CARD_BESIDE_README = "model_card.md"
TAG = "ddpm-hf"
COLOURS = {1: "grey", 3: "colour", 4: "colour and alpha"}


def as_text(value: object) -> str:
    """One line in which nothing is read as Markdown or HTML."""
    line = " ".join(str(value).encode(errors="replace").decode().split())
    # An underscore inside a word, as in most names, starts no emphasis.
    line = re.sub(r"[\\`*\[\]|~$#!{}]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line.replace("&", "&amp;"))
    return line.replace("<", "&lt;").replace(">", "&gt;")


def render_card(pipeline: DDPMPipeline, title: str, repo_id: str | None) -> str:
    training = read_note(pipeline.unet, "training") or {}
    scheduler, (channels, height, width) = pipeline.ddpm_scheduler.config, pipeline.picture_shape
    needs_plugin = None
    if scheduler.prediction_type == "mu":
        needs_plugin = "it predicts the posterior mean"
    elif pipeline.class_names:
        needs_plugin = "it is class-conditional"
    metadata = ModelCardData(
        library_name="diffusers",
        pipeline_tag="unconditional-image-generation",
        tags=["diffusers", "ddpm", TAG],
        license=" ".join(training.get("license", "").split()) or None,
        datasets=[training["dataset_id"]] if training.get("dataset_id") else None,
        base_model=training.get("base_model_id"),
    )
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = as_text
    body = environment.from_string(files(__package__).joinpath("card.md.jinja").read_text("utf-8")).render(
        title=title,
        repo_id=repo_id or ".",
        height=height,
        width=width,
        colours=COLOURS.get(channels, f"{channels}-channel"),
        classes=pipeline.class_names,
        needs_plugin=needs_plugin,
        parameters=pipeline.unet.num_parameters(),
        scheduler=scheduler,
        timesteps=scheduler.num_train_timesteps,
        training=training and dict.fromkeys(("credit", "base_model")) | training,
    )
    return f"---\n{metadata.to_yaml()}\n---\n\n{body}"


def is_ours(card: str) -> bool:
    return card.startswith("---") and TAG in card.split("---")[1].split()


def card_path(folder: Path) -> Path:
    """Where a run keeps its card: README.md, unless that is a file of the user's own."""
    readme = folder / CARD
    is_taken = (folder / RUN_MARKER).exists() and readme.exists() and not is_ours(readme.read_text("utf-8", "replace"))
    return folder / CARD_BESIDE_README if is_taken else readme


def readdress(card: str, repo_id: str) -> str:
    """Point the snippet of one of our cards at `repo_id`, and keep all that its owner has added."""
    if not is_ours(card):
        return card
    if repo_id != ".":
        card = card.replace("Run this in the model's folder:\n", "")
    return re.sub(
        r'(?m)^(pipe = \w+\.from_pretrained\()"[^"\n]*"', lambda match: match[1] + json.dumps(repo_id), card, count=1
    )


def add_score(card: Path, dataset: str, split: str, metric: str, label: str, value: float) -> None:
    """Record a score in the card's `model-index`, in place of an earlier one of its kind on the same data."""
    metadata: dict[str, Any] = metadata_load(card) or {}
    results = metadata.setdefault("model-index", [{"name": card.resolve().parent.name, "results": []}])[0]["results"]
    data = {"type": dataset, "name": dataset, "split": split}
    result = next((result for result in results if result["dataset"] == data), None)
    if result is None:
        result = {"task": {"type": "unconditional-image-generation"}, "dataset": data, "metrics": []}
        results.append(result)
    others = [entry for entry in result["metrics"] if entry["type"] != metric]
    result["metrics"] = [*others, {"type": metric, "name": label, "value": value}]
    metadata_save(card, metadata)
