"""Opening a MODEL: a Hub id, a model folder, a run folder or one of its checkpoints."""

import logging
import os
from pathlib import Path
from typing import Any

from diffusers.utils import logging as diffusers_logging

from .errors import InputError, first_line
from .execution import best_device
from .pipeline import DDPMPipeline
from .runs.checkpoints import check_whole
from .runs.model_folder import ModelFolder
from .runs.names import INDEX, RUN_MARKER, STATE_JSON

logger = logging.getLogger(__name__)


def is_picture_folder(model: str | os.PathLike) -> bool:
    """A folder that is neither a model nor a run."""
    folder = Path(model).expanduser()
    return folder.is_dir() and not any((folder / name).exists() for name in (INDEX, RUN_MARKER, "unet"))


def resolve_model(model: str | os.PathLike) -> str:
    """The folder or Hub id to load."""
    name, folder = str(model), Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"the model folder {name} does not exist")
        return name
    if (checkpoint := ModelFolder(folder).model_location) != folder:
        logger.info("Using %s, the newest state of this run", checkpoint)
        return str(checkpoint)
    if not (folder / INDEX).exists():
        raise InputError(f"{name} holds no model (no model_index.json) and no checkpoint")
    if (folder / STATE_JSON).exists():
        check_whole(folder, model_only=True)
    return str(folder)


def load_pipeline(
    model: str | os.PathLike, cache_dir: str | os.PathLike | None = None, device: Any = None
) -> DDPMPipeline:
    """The pipeline on `device`, by default the best at hand."""
    return load_resolved(resolve_model(model), cache_dir, device)


def load_resolved(location: str, cache_dir: str | os.PathLike | None = None, device: Any = None) -> DDPMPipeline:
    """For callers that also read the files beside the model: a live run may resolve elsewhere a second time."""
    shows_bars = diffusers_logging.is_progress_bar_enabled()
    diffusers_logging.disable_progress_bar()  # loading two parts needs none
    try:
        pipeline = DDPMPipeline.from_pretrained(location, cache_dir=cache_dir and os.path.expanduser(cache_dir))
    except Exception as error:  # diffusers, the Hub client and safetensors share no base class
        where = "" if os.path.isdir(location) else " (it is no local folder, so it was looked for on the Hub)"
        raise InputError(f"cannot load the model {location}{where}: {first_line(error)}") from error
    finally:
        if shows_bars:
            diffusers_logging.enable_progress_bar()
    if not all(parameter.isfinite().all() for parameter in pipeline.unet.parameters()):
        raise InputError(f"the weights of {location} are not finite (NaN or inf); use an earlier checkpoint")
    return pipeline.to(device or best_device())
