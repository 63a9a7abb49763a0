"""What a run tells as it goes: the JSON-lines log, the tracker and the preview files. None of it can end a run."""

import math
from dataclasses import asdict

import numpy as np
from accelerate import Accelerator
from PIL import Image

from ..exits import Extras
from ..runs.names import TRACKER_PROJECT
from ..runs.run_folder import RunFolder
from .settings import RunSettings


class Journal:
    def __init__(self, accelerator: Accelerator, folder: RunFolder, settings: RunSettings, extras: Extras) -> None:
        self.accelerator, self.folder, self.extras = accelerator, folder, extras
        self.tracker_folder = folder.root / settings.logging_dir / TRACKER_PROJECT
        with extras.attempt("start the tracker"):
            accelerator.init_trackers(TRACKER_PROJECT, {name: str(value) for name, value in asdict(settings).items()})

    def record(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        with self.extras.attempt("write the log"):
            if self.folder.log:
                self.folder.log.append(step, dict.fromkeys(values) | finite)
        with self.extras.attempt("write to the tracker"):
            self.accelerator.log(finite, step=step)

    def show(self, step: int, samples: Image.Image) -> None:
        with self.extras.attempt("save a preview"):
            self.folder.save_preview(step, samples)
        for tracker in self.accelerator.trackers:
            if tracker.name in ("tensorboard", "wandb"):
                layout = {"dataformats": "NHWC"} if tracker.name == "tensorboard" else {}
                with self.extras.attempt("write to the tracker"):
                    tracker.log_images({"samples": np.array(samples.convert("RGB"))[None]}, step=step, **layout)

    def close(self) -> None:
        with self.extras.attempt("close the tracker"):
            for tracker in self.accelerator.trackers:
                tracker.finish()
            self.folder.claim_tracker_files(self.tracker_folder)
