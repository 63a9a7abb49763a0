"""Whether a checkpoint can continue under today's command line, and what has changed if so."""

import logging
from pathlib import Path
from typing import Any

import xxhash

from ..classes import same_spelling
from ..errors import InputError
from ..images.ranges import PLAIN
from ..notes import read_note
from ..pipeline import DDPMPipeline
from ..runs.checkpoints import read_state
from ..runs.run_folder import read_marker
from .config import TrainConfig
from .corpus import Corpus
from .models import check_process, read_unet_config

logger = logging.getLogger(__name__)

SET_BY_THE_RUN = ("sample_size", "in_channels", "out_channels", "num_class_embeds", "dropout", "num_train_timesteps")


def read_earlier(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's state. Earlier releases left some of the settings to the run's folder."""
    state = read_state(checkpoint)
    implied = {"class_conditional": state["data"]["labels"] is not None}
    flags = {} if "checkpointing_steps" in state["settings"] else read_marker(checkpoint.absolute().parent)
    # Earlier releases took these where they had no effect, which is refused now.
    for name in ("label_column", "image_column", "dataset_config_name"):
        flags.pop(name, None)
    return state | {"settings": flags | implied | state["settings"]}


def describe_data(corpus: Corpus, conditional: bool | None) -> dict[str, Any]:
    pictures = corpus.pictures
    labels = xxhash.xxh3_64_hexdigest(pictures.labels.tobytes()) if conditional else None
    return {"pictures": len(pictures), "shape": list(pictures.shape), "content": pictures.digest, "labels": labels}


def check_same_model(config: TrainConfig, pipeline: DDPMPipeline, earlier: dict[str, Any]) -> None:
    had = earlier["settings"]
    check_process(config, pipeline.ddpm_scheduler, "the checkpoint")
    network = config.model or ("pretrained" if config.pretrained_model_name_or_path else None)
    comparisons = [
        ("--model", network, had["network"]),
        ("--recipe", config.recipe, had["recipe"]),
        ("--optimizer", config.optimizer, had["optimizer"]),
        ("--class_conditional", config.class_conditional, earlier["data"]["labels"] is not None),
        ("--dropout", config.dropout, pipeline.unet.config.dropout),
        ("--variance_type", config.variance_type, pipeline.scheduler.config.variance_type),
    ]
    if config.model_config_name_or_path:
        comparisons += [
            (f"the network's {key}", value, pipeline.unet.config.get(key))
            for key, value in read_unet_config(config).items()
            if not key.startswith("_") and key not in SET_BY_THE_RUN
        ]
    for name, now, before in comparisons:
        if now is not None and now != before:
            raise InputError(f"cannot resume: {name} is {now}, but the checkpoint has {before}")


def check_same_data(corpus: Corpus, pipeline: DDPMPipeline, before: dict[str, Any]) -> None:
    now = describe_data(corpus, before["labels"] is not None)
    # Releases that recorded no encoding rounded deep colours down, and kept what lay under transparent pixels.
    is_special = corpus.pictures.channels == 4 or bool(corpus.pictures.ranges.keys() - {PLAIN})
    if is_special and read_note(pipeline.unet, "pictures") is None:
        now["content"] = before["content"]
    if now != before:
        sizes = [f"{data['pictures']} pictures of {'x'.join(map(str, data['shape']))}" for data in (now, before)]
        detail = f"{sizes[0]}, not {sizes[1]}" if sizes[0] != sizes[1] else "its pictures, labels or cropping differ"
        raise InputError(
            f"cannot resume on other data ({detail}). To train this model on it, start a new --output_dir "
            "with --pretrained_model_name_or_path"
        )
    if before["labels"] is not None:
        _check_same_classes(corpus.source.class_names, pipeline.class_names)


def _check_same_classes(now: list[str], before: list[str]) -> None:
    for new, old in zip(map(same_spelling, now), map(same_spelling, before)):
        if new != old:
            raise InputError(
                f"cannot resume: the model's class {old!r} is now named {new!r}. Rename it back, or start a new "
                "--output_dir with --pretrained_model_name_or_path"
            )


def report_changes(now: dict[str, Any], before: dict[str, Any]) -> None:
    for name, value in now.items():
        if before.get(name, value) != value:
            logger.info("Changed on resume: %s %s -> %s", name, before[name], value)
