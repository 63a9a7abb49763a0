"""`Task`: what a run optimises. The loop, checkpoints, logs and export serve any task."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ...hub.grids import sample_grid
from ...models.conditioning import Conditioning
from ...models.execution import TrainableUNet, lay_out
from ...models.verdict import PictureSet
from ...pipeline.pipeline import DDPMPipeline
from ..settings import RunSettings
from ..state import TrainState

if TYPE_CHECKING:
    from ..callbacks.base import TrainCallback
    from ..trainer import Trainer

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
    further_networks = (0, 0)  # copies of the weights that the task adds to a model, and to a checkpoint's state

    def __init__(self, pipeline: DDPMPipeline, settings: RunSettings, device: torch.device) -> None:
        self.pipeline = pipeline.to(device)
        self.settings = settings
        self.device = device
        unet = copy.deepcopy(pipeline.unet).train()
        self.network = TrainableUNet(unet, settings.dtype, settings.compile)
        lay_out(pipeline.unet, self.network.layout).eval()
        pipeline.set_progress_bar_config(disable=True)

    @abstractmethod
    def batch(self, step: int, images_seen: int, slot: int) -> Batch:
        """The inputs of one pass of step `step`, which counts from 1. They may depend on nothing but the arguments.

        Each pass of each process fills one `slot`, so two processes do what two accumulated passes do. The device's
        default generator has been seeded for this slot.
        """

    @abstractmethod
    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        """The mean over the batch's rows."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What the task learns from. Checkpoints record it, so that a resume can refuse anything else."""

    @property
    def phase(self) -> Hashable:
        """Changes whenever `loss` starts to run other kernels than before."""
        return None

    def input_files(self) -> Iterable[str | Path | None]:
        """Those that the run must not replace."""
        return ()

    def callbacks(self, trainer: "Trainer") -> "list[TrainCallback]":
        """The task's own. They run before checkpoints are written, and their state is saved in them."""
        return []

    def check(self, state: TrainState) -> None:  # noqa: B027
        """Give this step's model its verdict on copies, before it is exported."""

    def validate(self, pipeline: DDPMPipeline) -> dict[str, float]:
        """Scores for the log and the card."""
        return {}

    def preview(self) -> Image.Image:
        """Samples of the current model, always from the same noise."""
        return sample_grid(self.pipeline, self.settings.eval_batch_size)

    def exported(self) -> DDPMPipeline:
        """The model for the top of the run's folder."""
        return self.pipeline

    def card_grid(self, preview: Image.Image | None) -> Image.Image | None:
        """Samples of `exported()` that may be published. `preview` is this step's, if there is one."""
        return preview or self.preview()

    def refine(self, seconds: float) -> bool:
        """Optional last work on `exported()` after `seconds` of training; returns whether it changed anything."""
        return False
