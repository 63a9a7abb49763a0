"""What travels with copies and fine-tunes of a model: its card, its licence and its credit."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm as hub_progress

from ..errors import first_line
from ..models.info import Training
from ..models.migrations import LOCAL_MODEL
from ..runs.model_folder import ModelFolder
from ..runs.names import CARD_BESIDE_README, LICENCE_FILES, README, SAMPLES, STATE_JSON
from .card import LICENCE_KEYS, SavedModel, as_generated
from .card_text import CardText

logger = logging.getLogger(__name__)


class _Quiet(hub_progress):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


@dataclass(frozen=True)
class Origin:
    hub_id: str | None
    card: CardText | None
    described: SavedModel | None  # the model that the card is about
    licences: list[Path]
    samples: Path | None

    @classmethod
    def of(cls, location: str, cache_dir: str | Path | None = None) -> Self:
        """`location` is a model's folder or its Hub id."""
        if os.path.isdir(location):
            return cls._of_folder(Path(location), None)
        wanted = [README, SAMPLES, *LICENCE_FILES]
        try:
            folder = snapshot_download(location, cache_dir=cache_dir, allow_patterns=wanted, tqdm_class=_Quiet)
        except OSError as error:  # offline, the model itself may still have come from the cache
            logger.warning("Cannot fetch the card of %s (%s); the new card only names it", location, first_line(error))
            return cls(location, None, None, [], None)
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
        return cls(hub_id, card, SavedModel.read(folder), licences, samples)

    def facts_for_derived_model(self, base: Training) -> dict[str, Any]:
        """Return the fields of `Training` that a model owes to this one. Its words stay plain text."""
        training = vars(base)
        metadata = self.card.metadata if self.card else training
        licence = {key: metadata[key] for key in LICENCE_KEYS if isinstance(metadata.get(key), str | list)}
        notices = [f"{key}: {value}" for key, value in licence.items()]
        notices += [f"{key}: {training[key]}" for key in ("credit", "dataset_id", "base_model_id") if training.get(key)]
        if self.card and self.described:
            generated = as_generated(self.card, self.described)
            notices += self.card.lines_beyond(generated) if generated else [self.card.body.strip()]
        notices += [path.read_text("utf-8-sig", "replace").strip() for path in self.licences]
        notices += [str(training["base_notices"])] if training.get("base_notices") else []
        facts = {"base_model": self.hub_id or LOCAL_MODEL, "base_model_id": self.hub_id}
        return facts | licence | {"base_notices": "\n".join(notices)}
