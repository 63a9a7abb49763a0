"""The rule for publishing a model: exactly its weights have passed a check against each of its sources.

Its sources are the sets of pictures that it may have learnt by heart. A model that our trainer did not make, or made
before it checked for copies, has none.
"""

from dataclasses import replace

from diffusers import UNet2DModel

from ..errors import InputError, flag
from .execution import fingerprint
from .guide import Guide
from .info import ModelInfo, PictureSet, Verdict, update_training


def record_verdict(unet: UNet2DModel, guide: Guide | None, verdict: Verdict) -> Verdict:
    """Make `verdict` that of these weights and this guide."""
    verdict = replace(verdict, weights=fingerprint(unet), guide=_name_of(guide))
    update_training(unet, copies=verdict)
    return verdict


def verdict_of(unet: UNet2DModel, guide: Guide | None, any_guide: bool = False) -> Verdict | None:
    """Return the verdict on exactly these weights, if there is one."""
    verdict = ModelInfo.of(unet).history.copies
    if verdict is None or verdict.weights is None:
        return verdict
    has_guide = any_guide or verdict.guide == _name_of(guide)
    return verdict if has_guide and verdict.weights == fingerprint(unet) else None


def uncleared_sources(unet: UNet2DModel, guide: Guide | None, any_guide: bool = False) -> list[PictureSet]:
    """Return the sources for which these weights have no pass. A model that is trained from them inherits those."""
    training, verdict = ModelInfo.of(unet).history, verdict_of(unet, guide, any_guide)
    cleared = verdict.checked if verdict and not verdict.is_copying else []
    has_copied = training.copies is not None and training.copies.is_copying
    uncleared = [source for source in training.sources if source.digest not in cleared]
    return [replace(source, was_copied=source.was_copied or has_copied) for source in uncleared]


def check_publishable(unet: UNet2DModel, guide: Guide | None) -> None:
    """Refuse a model that copies, or is not known not to."""
    if (verdict := verdict_of(unet, guide)) and verdict.is_copying:
        raise copying_error(verdict)
    if uncleared := uncleared_sources(unet, guide):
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


def _name_of(guide: Guide | None) -> str | None:
    return fingerprint(guide.unet) if guide else None
