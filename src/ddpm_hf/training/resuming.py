"""Whether a checkpoint can continue under today's settings."""

import json
from typing import Any

import xxhash
from diffusers import UNet2DModel

from ..config.training import TrainConfig
from ..data.training_set import TrainingSet
from ..errors import InputError, flag
from ..images.ranges import PLAIN
from ..pipeline.pipeline import DDPMPipeline
from ..runtime.names import same_spelling
from .initial_model import StartingPoint, check_process, read_unet_config

SET_BY_THE_RUN = ("sample_size", "in_channels", "out_channels", "num_class_embeds", "dropout", "num_train_timesteps")


def describe_data(data: TrainingSet, conditional: bool | None) -> dict[str, Any]:
    pictures = data.pictures
    labels = xxhash.xxh3_64_hexdigest(pictures.labels.tobytes()) if conditional else None
    about = {"pictures": len(pictures), "shape": list(pictures.shape), "content": pictures.digest, "labels": labels}
    return about | ({"conditions": data.conditions.digest} if data.conditions else {})


def check_same_model(config: TrainConfig, start: StartingPoint, unet: UNet2DModel | None) -> None:
    """Refuse flags or a `unet` that do not fit the checkpoint's model."""
    pipeline = start.pipeline
    assert pipeline
    check_process(config, pipeline.ddpm_scheduler, "the checkpoint")
    network = config.model or ("pretrained" if config.pretrained_model_name_or_path else None)
    comparisons = [
        (flag("model"), network, config.network),
        (flag("dropout"), config.dropout, pipeline.unet.config.dropout),
        (flag("variance_type"), config.variance_type, pipeline.scheduler.config.variance_type),
    ]
    if config.model_config_name_or_path or unet is not None:
        described = read_unet_config(config) if unet is None else unet.config
        comparisons += [
            (f"the network's {key}", value, pipeline.unet.config.get(key))
            for key, value in described.items()
            if not key.startswith("_") and key not in SET_BY_THE_RUN
        ]
    for name, now, before in comparisons:
        if now is not None and json.dumps(now) != json.dumps(before) and now != before:
            raise InputError(f"cannot resume: {name} is {now}, but the checkpoint has {before}")


def check_same_data(data: TrainingSet, pipeline: DDPMPipeline, before: dict[str, Any]) -> None:
    now = describe_data(data, before["labels"] is not None)
    # Releases that recorded no encoding rounded deep colours down, and kept what lay under transparent pixels.
    is_special = data.pictures.channels == 4 or bool(data.pictures.ranges.keys() - {PLAIN})
    if is_special and pipeline.info.pictures is None:
        now["content"] = before["content"]
    if now != before:
        sizes = [f"{side['pictures']} pictures of {'x'.join(map(str, side['shape']))}" for side in (now, before)]
        detail = "its pictures, labels, conditions or cropping differ" if len({*sizes}) == 1 else ", not ".join(sizes)
        raise InputError(
            f"cannot resume on other data ({detail}). To train this model on it, start a new {flag('output_dir')} "
            f"with {flag('pretrained_model_name_or_path')}"
        )
    if before["labels"] is not None:
        _check_same_classes(data.source.class_names, pipeline.class_names)


def _check_same_classes(now: list[str], before: list[str]) -> None:
    for new, old in zip(map(same_spelling, now), map(same_spelling, before)):
        if new != old:
            raise InputError(
                f"cannot resume: the model's class {old!r} is now named {new!r}. Rename it back, or start a new "
                f"{flag('output_dir')} with {flag('pretrained_model_name_or_path')}"
            )
