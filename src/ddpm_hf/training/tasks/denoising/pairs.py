"""Setting a run up on paired pictures, and showing how it does on them."""

from dataclasses import replace

from PIL import Image

from ....data.rows import evenly_spaced
from ....data.training_set import TrainingSet
from ....errors import InputError, flag
from ....images import grid, to_pil
from ....models.classes import ClassIndex
from ....models.pairing import GIVEN, Pairing, resized, with_pairing
from ....pipeline.pipeline import DDPMPipeline
from ....pipeline.series import Series
from ....runtime.options import SamplingOptions
from ...config import TrainConfig

PAIRS_IN_A_ROW = 2


def asked_kind(config: TrainConfig) -> str | None:
    return GIVEN if config.condition_dir or config.condition_column else config.condition_from


def check_request(config: TrainConfig, known: Pairing | None, is_latent: bool, is_resumed: bool) -> None:
    """`known` is that of the model which the run goes on from."""
    kind = asked_kind(config)
    ways = f"{flag('condition_dir')}, {flag('condition_column')} or {flag('condition_from')}"
    if kind and is_latent:
        raise InputError(f"paired pictures do not work on latents; leave out {flag('latent')}")
    if known and kind != known.kind:
        way = f"{flag('condition_dir')} or {flag('condition_column')}"
        raise InputError(
            f"the model is paired, and needs {way if known.kind == GIVEN else flag('condition_from', known.kind)}"
        )
    if kind and is_resumed and not known:
        raise InputError(f"cannot resume with {ways}: the checkpoint has no condition")


def pair(pipeline: DDPMPipeline, config: TrainConfig, data: TrainingSet) -> DDPMPipeline:
    """The model of a new run, with the condition that the config asks for."""
    kind = asked_kind(config)
    if kind is None:
        return pipeline
    can_be_dropped = bool(config.label_dropout)
    if known := pipeline.pairing:
        replace(known, can_be_dropped=can_be_dropped).record(pipeline.unet)
        return pipeline
    if kind == "grey" and data.pictures.channels == 1:
        raise InputError(f"{flag('condition_from', 'grey')} needs colour pictures, but these are grey")
    if data.conditions:
        pairing = Pairing(kind, data.conditions.channels, can_be_dropped, data.conditions.ranges)
    else:
        pairing = Pairing(kind, 1 if kind == "grey" else data.pictures.channels, can_be_dropped)
    return DDPMPipeline(with_pairing(pipeline.unet, pairing), pipeline.scheduler)


def preview(pipeline: DDPMPipeline, pairing: Pairing, data: TrainingSet, count: int, steps: int) -> Image.Image:
    """Condition, sample and truth, for held-out pairs if there are any."""
    is_held_out = len(data.held_out_indices) > 0
    pictures = data.held_out if is_held_out else data.pictures
    indices = data.held_out_indices if is_held_out else data.indices
    indices = indices[evenly_spaced(len(indices), count)]
    truths = pictures.batch(indices)
    conditions = data.conditions_of(pairing, indices, is_held_out)
    labels = [ClassIndex(label) if label >= 0 else None for label in pictures.labels[indices].tolist()]
    options = SamplingOptions(num_inference_steps=min(steps, pipeline.num_train_timesteps))
    series = Series(pipeline, options, labels if pipeline.class_names else (), conditions=conditions)
    columns = [resized(conditions, truths.shape[2:]), series.pictures(range(len(indices))), truths]
    cells = [cell.convert("RGB") for row in zip(*map(to_pil, columns)) for cell in row]
    return grid(cells, 3 * PAIRS_IN_A_ROW)
