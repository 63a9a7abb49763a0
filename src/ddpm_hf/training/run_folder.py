"""A run's output folder: claiming it, and clearing only what is ours."""

import json
import logging
from pathlib import Path

from filelock import FileLock, Timeout

from ..checkpoint_folders import SPARE_PREFIX, check_whole, checkpoints, newest_whole
from ..errors import InputError
from ..hub.card import SAMPLES, card_path
from ..storage import LOG_FILE, RUN_MARKER, STAGING_PREFIX, remove
from .config import TrainConfig

logger = logging.getLogger(__name__)

PREVIEWS, TRACKER_PROJECT = "previews", "ddpm-hf"
MODEL_FILES = (
    "model_index.json",
    "unet/config.json",
    "unet/diffusion_pytorch_model.safetensors",
    "scheduler/scheduler_config.json",
)


def lock(folder: Path) -> FileLock:
    """Held until the process ends, however it ends."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output_dir {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    held = FileLock(folder / ".lock")
    try:
        held.acquire(timeout=0)
    except Timeout:
        raise InputError(f"{folder} is in use by another run; stop that, or choose another --output_dir") from None
    return held


def find_checkpoint(config: TrainConfig) -> Path | None:
    """Where this run continues from, if anywhere. Refuses a folder in which it would destroy another run."""
    folder, asked, checkpoint = Path(config.output_dir), config.resume_from_checkpoint, None
    if asked == "latest":
        checkpoint = newest_whole(folder)
        if checkpoint is None and checkpoints(folder) and not config.overwrite_output_dir:
            raise InputError(f"every checkpoint in {folder} is damaged; --overwrite_output_dir starts afresh")
    elif asked is not None:
        checkpoint = next((path for path in (Path(asked), folder / asked) if path.is_dir()), None)
        if checkpoint is None:
            raise InputError(f"the checkpoint {asked} does not exist")
        check_whole(checkpoint)
    if _is_inside(checkpoint, folder):
        return checkpoint
    if not checkpoint and _is_inside(config.pretrained_model_name_or_path, folder):
        raise InputError("the pretrained model lies in --output_dir, where it would be replaced; choose another")
    holds_a_run = (folder / "model_index.json").exists() or any(folder.glob("checkpoint-[0-9]*/*"))
    if holds_a_run and not config.overwrite_output_dir:
        raise InputError(
            f"{folder} already holds a run: continue it with --resume_from_checkpoint latest (if it has checkpoints "
            "of ours), replace it with --overwrite_output_dir, or choose another --output_dir"
        )
    in_the_way = [name for name in (*MODEL_FILES, SAMPLES, LOG_FILE) if (folder / name).exists()]
    if in_the_way and not (folder / RUN_MARKER).exists() and not config.overwrite_output_dir:
        raise InputError(f"a run would replace {folder / in_the_way[0]}; move it, or pass --overwrite_output_dir")
    return checkpoint


def take_over(config: TrainConfig, checkpoint: Path | None, step: int) -> None:
    """Make the folder this run's. Called once all input is known to be good."""
    folder = Path(config.output_dir)
    for leftover in list(folder.glob(f"{STAGING_PREFIX}*")):
        remove(leftover)
    if checkpoint and _is_inside(checkpoint, folder):
        for later_step, later in checkpoints(folder).items():
            if later_step > step:
                set_aside(later)
        if checkpoint.name.startswith(SPARE_PREFIX):
            checkpoint.rename(checkpoint.with_name(checkpoint.name.removeprefix(SPARE_PREFIX)))
    elif (folder / RUN_MARKER).exists():
        for path in (
            *(folder / name for name in (*MODEL_FILES, SAMPLES, LOG_FILE)),
            card_path(folder),
            *checkpoints(folder).values(),
            *folder.glob(f"{PREVIEWS}/step-*.png"),
            folder / config.logging_dir / TRACKER_PROJECT,
        ):
            remove(path)
    (folder / RUN_MARKER).write_text(json.dumps(config.publishable(), indent=2) + "\n")


def set_aside(folder: Path) -> None:
    """Keep a checkpoint that this run's history has left behind, where no resume will pick it."""
    names = (folder.with_name(f"set-aside-{number}-{folder.name}") for number in range(1, 10**6))
    logger.info("Moved %s to %s", folder.name, folder.rename(next(name for name in names if not name.exists())))


def _is_inside(path: str | Path | None, folder: Path) -> bool:
    return (
        path is not None
        and Path(path).exists()
        and folder.resolve() in (Path(path).resolve(), Path(path).resolve().parent)
    )
