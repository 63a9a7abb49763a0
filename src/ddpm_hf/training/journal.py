"""What a run tells as it goes: the JSON-lines log, the tracker and the preview files."""

import json
import math
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from PIL import Image

from ..storage import LOG_FILE, updated_files
from .run_folder import PREVIEWS, TRACKER_PROJECT


class Journal:
    def __init__(self, accelerator: Accelerator, folder: Path, step: int, settings: dict[str, object]) -> None:
        self.accelerator, self.folder = accelerator, folder
        accelerator.init_trackers(TRACKER_PROJECT, {name: str(value) for name, value in settings.items()})
        if (folder / LOG_FILE).exists():
            # Steps after the checkpoint will be run again, and a kill may have cut the last line short.
            lines = (folder / LOG_FILE).read_text().splitlines(keepends=True)
            with updated_files(folder) as staging:
                (staging / LOG_FILE).write_text("".join(line for line in lines if _step_of(line) <= step))

    def record(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        with (self.folder / LOG_FILE).open("a") as log:
            log.write(json.dumps({"step": step, **dict.fromkeys(values), **finite}) + "\n")
        self.accelerator.log(finite, step=step)

    def show(self, step: int, samples: Image.Image) -> None:
        (self.folder / PREVIEWS).mkdir(exist_ok=True)
        samples.save(self.folder / PREVIEWS / f"step-{step:07d}.png")
        for tracker in self.accelerator.trackers:
            if tracker.name in ("tensorboard", "wandb"):
                tracker.log_images(
                    {"samples": np.array(samples.convert("RGB"))[None]}, step=step, **_layout(tracker.name)
                )

    def close(self) -> None:
        for tracker in self.accelerator.trackers:
            tracker.finish()


def _layout(tracker: str) -> dict[str, str]:
    return {"dataformats": "NHWC"} if tracker == "tensorboard" else {}


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"] if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
