"""`TrainState`: what callbacks see of a run."""

from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from ..pipeline.pipeline import DDPMPipeline
from .settings import RunSettings


@dataclass
class TrainState:
    """Where a run stands. Callbacks may set `should_stop`, and should only read the rest.

    Attributes:
        pipeline: The model with its averaged weights, ready to sample.
        settings: Every choice of the run, under the names of the config.
        output_dir: The run's folder.
        step: Optimizer steps taken, resumes included.
        images_seen: Pictures drawn for those steps, over all processes.
        seconds: Time spent training, resumes included.
        logs: The newest line of the log, such as `loss` and `lr`, or `held_out_loss`.
        preview: The newest grid of samples.
        checkpoint: The newest checkpoint that this call has written.
        should_stop: Set it to end the run after this step. The run is saved and exported, and can be resumed.
        interrupted: Whether a signal or an error is ending the run.
    """

    pipeline: DDPMPipeline
    settings: RunSettings
    output_dir: Path
    step: int = 0
    images_seen: int = 0
    seconds: float = 0.0
    logs: dict[str, float] = field(default_factory=dict)
    preview: Image.Image | None = None
    checkpoint: Path | None = None
    should_stop: bool = False
    interrupted: bool = False

    @property
    def progress(self) -> float:
        """The share of the run's steps or minutes that is spent."""
        return self.settings.progress(self.step, self.seconds)

    @property
    def is_ending(self) -> bool:
        """Whether this step is the last."""
        return self.should_stop or self.interrupted or self.progress >= 1
