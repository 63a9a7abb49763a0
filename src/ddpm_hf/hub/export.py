"""Exporting a model into a folder, with its card, its samples and what it owes to the model that it came from."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm as hub_progress
from PIL import Image

from ..errors import InputError, first_line
from ..evaluation.guard import CopyCheck
from ..models.info import Training
from ..models.migrations import LOCAL_MODEL
from ..pipeline.pipeline import DDPMPipeline
from ..runs.model_folder import ModelFolder
from ..runs.names import CARD_BESIDE_README, INDEX, LICENCE_FILES, OPTIONAL_MODEL_FILES, README, SAMPLES, STATE_JSON
from .card import LICENCE_KEYS, CardText, SavedModel, render_card, update_card, without_our_scores
from .grids import SampleGrid, is_safe_to_show, sample_grid

logger = logging.getLogger(__name__)


class _Quiet(hub_progress):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


@dataclass(frozen=True)
class Origin:
    """What travels with copies and fine-tunes of a model: its card, its licence files and its samples."""

    hub_id: str | None = None
    folder: Path | None = None  # of the model that the card is about
    card: CardText | None = None
    licences: Sequence[Path] = ()
    samples: Path | None = None

    @classmethod
    def of(cls, location: str, cache_dir: str | Path | None = None) -> Self:
        """Read the origin of a model, from its folder or its Hub id."""
        if os.path.isdir(location):
            return cls._of_folder(Path(location), None)
        wanted = [README, SAMPLES, *LICENCE_FILES]
        try:
            folder = snapshot_download(location, cache_dir=cache_dir, allow_patterns=wanted, tqdm_class=_Quiet)
        except OSError as error:  # offline, the model itself may still have come from the cache
            logger.warning("Cannot fetch the card of %s (%s); the new card only names it", location, first_line(error))
            return cls(location)
        return cls._of_folder(Path(folder), location)

    @classmethod
    def _of_folder(cls, folder: Path, hub_id: str | None) -> Self:
        samples = folder / SAMPLES if (folder / SAMPLES).is_file() else None
        # A checkpoint has no card; its run's holds the owner's terms.
        parent = Path(os.path.abspath(folder)).parent
        if (folder / STATE_JSON).exists() and not (folder / README).exists() and ModelFolder(parent).holds_a_run:
            folder = parent
        name = ModelFolder(folder).card_name if hub_id is None else README
        card = CardText.read(folder / name) if name and (folder / name).is_file() else None
        # Beside someone else's README, a licence is about something else too.
        is_about_the_model = not str(name).startswith(Path(CARD_BESIDE_README).stem)
        licences = [folder / name for name in LICENCE_FILES if is_about_the_model and (folder / name).is_file()]
        return cls(hub_id, folder, card, licences, samples)

    def metadata_for_derived_model(self, base: Training) -> dict[str, Any]:
        """Return the fields of `Training` that a model owes to this one. Its words stay plain text."""
        metadata = self.card.metadata if self.card else vars(base)
        licence = {key: metadata[key] for key in LICENCE_KEYS if isinstance(metadata.get(key), str | list)}
        credits = {"credit": base.credit, "dataset_id": base.dataset_id, "base_model_id": base.base_model_id}
        notices = [f"{key}: {value}" for key, value in (licence | credits).items() if value]
        notices += [self.card.own_text.strip()] if self.card else []
        notices += [path.read_text("utf-8-sig", "replace").strip() for path in self.licences]
        notices.append(str(base.base_notices or ""))
        names = {"base_model": self.hub_id or LOCAL_MODEL, "base_model_id": self.hub_id}
        return names | licence | {"base_notices": "\n".join(filter(None, notices))}


def export(
    folder: ModelFolder,
    save: Callable[[Path], None],
    continues: bool,
    repo_id: str | None = None,
    new_card: Callable[[Path], CardText] | None = None,
) -> None:
    """Put the model that `save(staging)` writes at the top of `folder`.

    If it `continues` the model that is there, that one's card is updated. Otherwise it gets `new_card(staging)`,
    beside the old card if its owner has edited that.
    """
    with folder.mutex, folder.staging() as staging:
        save(staging)
        for optional in (SAMPLES, *LICENCE_FILES):  # the owner's own stay
            if not folder.is_free(optional):
                (staging / optional).unlink(missing_ok=True)
        name, merged = folder.card_name, []
        if continues and name:
            if card := _updated_card(folder, name, staging, repo_id):
                (staging / name).write_bytes(card.encode())
                merged = [name]
        else:
            card = new_card(staging) if new_card else render_card(SavedModel.read(staging), repo_id)
            (staging / folder.name_for_new_card()).write_bytes(card.encode())
        stale = [SAMPLES, *(file for file in OPTIONAL_MODEL_FILES if not (staging / file).exists())]
        if not continues:  # without its index, a model that is half the old one and half the new cannot be opened
            stale += [INDEX, *LICENCE_FILES, *filter(None, [name])]
        folder.commit(staging, replacing=stale, merged=merged)


def _updated_card(folder: ModelFolder, name: str, staging: Path, repo_id: str | None) -> CardText | None:
    """Return the folder's card for the model in `staging`; None if it is to stay as it is."""
    model = SavedModel.read(staging)
    if not folder.is_free(SAMPLES):
        model = replace(model, has_samples=True)
    try:
        card = CardText.read(folder.root / name)
        updated = update_card(card, folder.read_info(), model, repo_id or card.repo_id)
        if "model-index" in updated.metadata and not folder.has_weights_of(staging):
            updated = without_our_scores(updated)
    except (InputError, AttributeError, TypeError) as error:  # the last two from a `model-index` of another shape
        logger.warning("The card is left as it is, and may be out of date: %s", error)
        return None
    return None if updated == card else updated


def save_copy(pipeline: DDPMPipeline, origin: Origin, staging: Path, check: CopyCheck | None = None) -> None:
    """Save the model afresh, so that no stray file or local path travels with it. With a `check`, its grid is new."""
    pipeline.save_pretrained(staging)
    for licence in origin.licences:
        shutil.copyfile(licence, staging / licence.name)
    if check:
        if grid := None if pipeline.pairing else SampleGrid(pipeline).image_without(check):
            grid.save(staging / SAMPLES)
    elif origin.samples:
        with Image.open(origin.samples) as samples:
            samples.save(staging / SAMPLES)
    elif is_safe_to_show(pipeline):
        sample_grid(pipeline).save(staging / SAMPLES)


def card_of_copy(origin: Origin, model: SavedModel, repo_id: str | None) -> CardText:
    """Return the origin's card, updated for its copy `model`."""
    if origin.card and origin.folder:
        old = SavedModel.read(origin.folder).info
        card = update_card(origin.card, old, model, repo_id)
        if old.history.steps != model.info.history.steps:  # a checkpoint takes its run's card
            card = without_our_scores(card)
    else:
        card = render_card(model, repo_id)
    if origin.hub_id not in (None, repo_id) and "base_model" not in card.metadata:
        card = card.with_value("base_model", origin.hub_id)
    return card


def export_copy(pipeline: DDPMPipeline, origin: Origin, folder: ModelFolder, is_same_model: bool) -> None:
    """Export a pipeline that was loaded from `origin`, with the card, licence and samples that it had there.

    If `folder` holds this model already, and its card is the origin's or has edits of its own, that card stays.
    """
    is_in_place = origin.folder is not None and origin.folder.resolve() == folder.root.resolve()
    is_edited = folder.card_name is not None and folder.standing(folder.card_name) != "ours"
    export(
        folder,
        lambda staging: save_copy(pipeline, origin, staging),
        continues=is_same_model and (is_in_place or is_edited),
        new_card=lambda staging: card_of_copy(origin, SavedModel.read(staging), None),
    )
