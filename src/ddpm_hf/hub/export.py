"""A model folder as it is published: the pipeline, its card and its samples."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from ..errors import InputError
from ..evaluation.guard import CopyCheck
from ..pipeline.pipeline import DDPMPipeline
from ..runs.model_folder import ModelFolder
from ..runs.names import INDEX, LICENCE_FILES, OPTIONAL_MODEL_FILES, SAMPLES
from .card import SavedModel, address_of, as_generated, render_card, update_card, without_our_scores
from .card_text import CardText
from .grids import SampleGrid, is_safe_to_show, sample_grid
from .origin import Origin

logger = logging.getLogger(__name__)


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
            (staging / _name_for_new_card(folder)).write_bytes(card.encode())
        stale = [SAMPLES, *(file for file in OPTIONAL_MODEL_FILES if not (staging / file).exists())]
        if not continues:  # without its index, a model that is half the old one and half the new cannot be opened
            stale += [INDEX, *LICENCE_FILES, *filter(None, [name])]
        folder.commit(staging, replacing=stale, merged=merged)


def _updated_card(folder: ModelFolder, name: str, staging: Path, repo_id: str | None) -> CardText | None:
    old, new = SavedModel.read(folder.root), SavedModel.read(staging)
    if not folder.is_free(SAMPLES):
        new = new.with_samples()
    try:
        card = CardText.read(folder.root / name)
        updated = update_card(card, old, new, repo_id or address_of(card))
        if "model-index" in updated.metadata and not folder.has_weights_of(staging):
            updated = without_our_scores(updated)
    except (InputError, AttributeError, TypeError) as error:  # the last two from a `model-index` of another shape
        logger.warning("The card is left as it is, and may be out of date: %s", error)
        return None
    return None if updated == card else updated


def _name_for_new_card(folder: ModelFolder) -> str:
    name = folder.card_name
    if name and folder.standing(name) == "presumed":
        try:
            card = CardText.read(folder.root / name)
            generated = as_generated(card, SavedModel.read(folder.root))
        except InputError:
            generated = None
        if generated is None or card.lines_beyond(generated):
            folder.disown(name)
    return folder.name_for_new_card()


def save_copy(pipeline: DDPMPipeline, origin: Origin, staging: Path, check: CopyCheck | None = None) -> None:
    """The model is saved afresh, so no stray file or local path travels with it. With a `check`, its grid is new."""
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
    """The origin's card, for its copy `model`."""
    if origin.card and origin.described:
        old = SavedModel.read(origin.described.folder, model.parameters)
        card = update_card(origin.card, old, model, repo_id)
        if old.training.get("steps") != model.training.get("steps"):  # a checkpoint takes its run's card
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
    is_in_place = origin.described is not None and origin.described.folder.resolve() == folder.root.resolve()
    is_edited = folder.card_name is not None and folder.standing(folder.card_name) != "ours"
    export(
        folder,
        lambda staging: save_copy(pipeline, origin, staging),
        continues=is_same_model and (is_in_place or is_edited),
        new_card=lambda staging: card_of_copy(origin, SavedModel.read(staging), None),
    )
