"""`Task`: what a run optimises. The loop, checkpoints, logs and export serve any task."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from ..hub.grids import sample_grid
from ..models.conditioning import Conditioning
from ..models.execution import TrainableUNet, lay_out
from ..models.info import PictureSet, update_training
from ..pipeline.pipeline import DDPMPipeline
from ..runtime.devices import DTYPES
from .callbacks import TrainState
from .run import Run

NetworkCall = Callable[[Tensor, Tensor, Conditioning], Tensor]  # x_t, t on its device, and the conditioning


class Batch(NamedTuple):
    """Tensors in nested tuples. If the batch is split to fit the memory, `rows` are split and `shared` is not."""

    rows: Any
    shared: Any = None


class Task(ABC):
    """Trains `network`, a copy of the pipeline's UNet, and keeps the pipeline's own as the moving average."""

    can_be_recorded = False  # whether `loss` reads no value on the host, so that a CUDA graph can replay it
    epoch_size: int | None = None  # pictures in one pass over the data, if there is data
    source: PictureSet | None = None  # the pictures that `check` compares with
    further_networks = 0  # copies of the weights that the task adds to a checkpoint by the end of the run
    makes_guide = False

    # Pictures between previews, and between exports, if the config sets that.
    preview_every: int | None = None
    export_every: int | None = None

    def __init__(self, pipeline: DDPMPipeline, run: Run) -> None:
        self.config = run.config
        self.device = run.processes.device
        self.dtype = DTYPES[run.config.precision]
        if run.processes.count > 1 and not run.resumed:  # each has made its own first weights, perhaps unseeded
            pipeline.unet.load_state_dict(run.processes.on_main(pipeline.unet.state_dict))
        self.pipeline = pipeline.to(self.device)
        self.network = TrainableUNet(copy.deepcopy(pipeline.unet).train(), self.dtype, run.config.compile)
        lay_out(pipeline.unet, self.network.layout).eval()
        self.averages: dict[str, Tensor] = dict(pipeline.unet.named_parameters())  # of `network`'s, by name
        if pipeline.clusters:
            self.averages["cluster_offsets"] = pipeline.clusters.to(self.device).offsets
            self.network.learn_clusters(pipeline.clusters.offsets)
        pipeline.set_progress_bar_config(disable=True)

    @abstractmethod
    def batch(self, step: int, images_seen: int, pass_index: int) -> Batch:
        """Return the inputs of one pass of step `step`, which counts from 1. They depend only on the arguments.

        Each pass of each process has its own `pass_index`, so two processes do what two accumulated passes do. The
        device's default generator has been seeded for this pass.
        """

    @abstractmethod
    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        """Return the mean loss over the batch's rows."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Say what the task learns from. Checkpoints record it, so that a resume can refuse anything else."""

    @property
    def phase(self) -> Hashable:
        """Changes whenever `loss` starts to run other kernels than before."""
        return None

    def input_files(self) -> Iterable[str | Path | None]:
        """List the files that the run reads, and so must not replace."""
        return ()

    def after_step(self, state: TrainState) -> dict[str, float]:
        """Do the task's own work between steps, in the first process. Returns any values for the log."""
        return {}

    def check(self, state: TrainState) -> None:  # noqa: B027
        """Give this step's model its verdict on copies, before it is exported."""

    def finish(self, state: TrainState) -> None:  # noqa: B027
        """Do the task's own work after the last step, and before the last checkpoint."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return what a resume needs beside the model and the optimizer."""
        return {}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:  # noqa: B027
        """Take this task's tensors from all those of a checkpoint."""

    def record_progress(self, state: TrainState) -> None:
        """Note in the model how far it has come, before it is saved."""
        progress = {"steps": state.step, "seconds": round(state.seconds, 1)}
        update_training(self.pipeline.unet, **progress, held_out_loss=None, finished=False)

    def validate(self, pipeline: DDPMPipeline) -> dict[str, float]:
        """Return scores for the log and the card."""
        return {}

    def preview(self) -> Image.Image:
        """Draw samples of the current model, always from the same noise."""
        return sample_grid(self.pipeline, self.config.eval_batch_size)

    def exported(self) -> DDPMPipeline:
        """Return the model for the top of the run's folder."""
        return self.pipeline

    def card_grid(self, preview: Image.Image | None) -> Image.Image | None:
        """Draw samples of `exported()` that may be published. `preview` is this step's, if there is one."""
        return preview or self.preview()

    def refine(self, seconds: float) -> bool:
        """Do any last work on `exported()` after `seconds` of training; returns whether it changed anything."""
        return False
