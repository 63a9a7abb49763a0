"""What a model records of its checks for copies, and the rule for publishing it.

A model lists its sources: the sets of pictures that it may have learnt by heart. A verdict names the weights and the
guide that it measured, and the sources that it compared them with. Publishing needs a pass for every source.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

from diffusers import UNet2DModel

from ..errors import InputError, flag
from .execution import fingerprint
from .guide import Guide
from .notes import read_note, write_note


@dataclass(frozen=True)
class PictureSet:
    """A source, with enough to know its pictures again. Release 0.2.0 recorded only their count."""

    count: int
    digest: str | None = None
    shape: list[int] | None = None
    center_crop: bool = False
    deep: bool = False
    was_copied: bool = False  # by a model that this one was trained from


def _training(unet: UNet2DModel) -> dict[str, Any]:
    return read_note(unet, "training") or {}


def sources_of(unet: UNet2DModel) -> list[PictureSet]:
    """Empty for a model that our trainer did not make, or made before it checked for copies."""
    training = _training(unet)
    if "sources" in training:
        return [PictureSet(**source) for source in training["sources"]]
    return [PictureSet(training["pictures"])] if {"run", "pictures"} <= training.keys() else []


def record_sources(unet: UNet2DModel, sources: list[PictureSet]) -> None:
    write_note(unet, "training", _training(unet) | {"sources": [asdict(source) for source in sources]})


def record_verdict(unet: UNet2DModel, guide: Guide | None, verdict: dict[str, Any]) -> None:
    """Make `verdict` that of these weights."""
    names = {"weights": fingerprint(unet), "guide": guide and fingerprint(guide.unet)}
    write_note(unet, "training", _training(unet) | {"copies": verdict | names})


def verdict_of(unet: UNet2DModel, guide: Guide | None, any_guide: bool = False) -> dict[str, Any]:
    """The verdict on exactly these weights; empty if there is none."""
    training = _training(unet)
    verdict = training.get("copies") or {}
    if "weights" in verdict:
        has_guide = any_guide or verdict["guide"] == (guide and fingerprint(guide.unet))
        return verdict if has_guide and verdict["weights"] == fingerprint(unet) else {}
    # Release 0.2.0 named only the step, which for a student is its teacher's. Later weights copy no less.
    if verdict and (verdict["is_copying"] or verdict["step"] == training.get("steps") or read_note(unet, "student")):
        return verdict | {"checked": [source.digest for source in sources_of(unet)]}
    return {}


def uncleared_sources(unet: UNet2DModel, verdict: dict[str, Any]) -> list[PictureSet]:
    """Those for which `verdict`, the model's own, is no pass. A model that is trained from this one inherits them."""
    cleared = verdict["checked"] if verdict and not verdict["is_copying"] else []
    has_copied = bool((_training(unet).get("copies") or {}).get("is_copying"))
    uncleared = [source for source in sources_of(unet) if source.digest not in cleared]
    return [replace(source, was_copied=source.was_copied or has_copied) for source in uncleared]


def check_publishable(unet: UNet2DModel, guide: Guide | None) -> None:
    """Refuse a model that copies, or is not known not to."""
    verdict = verdict_of(unet, guide)
    if verdict.get("is_copying"):
        raise copying_error(verdict["share"])
    if uncleared := uncleared_sources(unet, verdict):
        raise unchecked_error(uncleared[0])


def copying_error(share: float) -> InputError:
    return InputError(
        f"this model repeats its training pictures ({share:.0%} of its samples are copies), so publishing it would "
        f"publish them. If you mean to, pass {flag('allow_copies', True)}"
    )


def unchecked_error(source: PictureSet) -> InputError:
    learner = "an earlier model or state was found to copy" if source.was_copied else "they have learnt from"
    return InputError(
        f"these weights have not been checked for copies of the {source.count:,} pictures that {learner}. To make that "
        f"check, give those pictures to push as {flag('train_data_dir')} or {flag('dataset_name')}. If they may be "
        f"public, pass {flag('allow_copies', True)}"
    )
