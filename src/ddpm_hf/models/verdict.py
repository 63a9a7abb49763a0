"""The rule for publishing a model: exactly its weights have passed a check against each of its sources.

Its sources are the sets of pictures that it may have learnt by heart. A model that our trainer did not make, or made
before it checked for copies, has none.
"""

from dataclasses import replace
from typing import Protocol

from diffusers import UNet2DModel

from ..errors import InputError, flag
from .clusters import Clusters
from .execution import fingerprint
from .guide import Guide
from .info import ModelInfo, PictureSet, Verdict, update_training


class Model(Protocol):
    """The parts of a pipeline that have learnt from pictures."""

    unet: UNet2DModel
    guide: Guide | None
    clusters: Clusters | None


def record_verdict(model: Model, verdict: Verdict) -> Verdict:
    """Make `verdict` that of exactly this model."""
    verdict = replace(verdict, weights=fingerprint(model.unet), guide=_other_weights(model))
    update_training(model.unet, copies=verdict)
    return verdict


def verdict_of(model: Model | UNet2DModel) -> Verdict | None:
    """Return the verdict on exactly this model, if there is one. A bare network has that of the model it came from."""
    unet = model if isinstance(model, UNet2DModel) else model.unet
    verdict = ModelInfo.of(unet).history.copies
    if verdict is None or verdict.weights is None:
        return verdict
    has_same_parts = model is unet or verdict.guide == _other_weights(model)
    return verdict if has_same_parts and verdict.weights == fingerprint(unet) else None


def uncleared_sources(model: Model | UNet2DModel) -> list[PictureSet]:
    """Return the sources for which this model has no pass. A model that is trained from it inherits those."""
    training = ModelInfo.of(model if isinstance(model, UNet2DModel) else model.unet).history
    verdict = verdict_of(model)
    cleared = verdict.checked if verdict and not verdict.is_copying else []
    has_copied = training.copies is not None and training.copies.is_copying
    uncleared = [source for source in training.sources if source.digest not in cleared]
    return [replace(source, was_copied=source.was_copied or has_copied) for source in uncleared]


def check_publishable(model: Model) -> None:
    """Refuse a model that copies, or is not known not to."""
    if (verdict := verdict_of(model)) and verdict.is_copying:
        raise copying_error(verdict)
    if uncleared := uncleared_sources(model):
        raise unchecked_error(uncleared[0])


def copying_error(verdict: Verdict) -> InputError:
    return InputError(
        f"this model repeats its training pictures ({verdict.share:.0%} of its samples are copies), so publishing it "
        f"would publish them. If you mean to, pass {flag('allow_copies', True)}"
    )


def unchecked_error(source: PictureSet) -> InputError:
    learner = "an earlier model or state was found to copy" if source.was_copied else "they have learnt from"
    return InputError(
        f"these weights have not been checked for copies of the {source.count:,} pictures that {learner}. To make that "
        f"check, give those pictures to push as {flag('train_data_dir')} or {flag('dataset_name')}. If they may be "
        f"public, pass {flag('allow_copies', True)}"
    )


def _other_weights(model: Model) -> str | None:
    parts = [model.guide.unet if model.guide else None, model.clusters]
    return " ".join(map(fingerprint, filter(None, parts))) or None
