"""Keeping an earlier state of the run as its model's guide."""

import torch
from diffusers import UNet2DModel
from torch import Tensor

from ....models.guide import Guide
from ....models.notes import KEY
from ....pipeline.pipeline import DDPMPipeline
from ...callbacks.base import TrainCallback
from ...callbacks.writer import host_network
from ...state import TrainState

FIRST_STEP = 256  # earlier states are too unlike the later ones


class GuideKeeper(TrainCallback):
    """Takes the average at each power of two, and makes it the guide at the next.

    So the guide has had between a quarter and a half of the steps, however the run is resumed or extended.
    """

    def __init__(self, pipeline: DDPMPipeline) -> None:
        self.pipeline = pipeline
        self.next: Guide | None = None

    def on_train_begin(self, state: TrainState) -> None:
        self.on_step_end(state)  # an error may have cut this step's turn off

    def on_step_end(self, state: TrainState) -> None:
        is_due = state.step >= FIRST_STEP and state.step.bit_count() == 1
        if is_due and (self.next is None or self.next.steps < state.step):
            self.pipeline.guide = self.next
            self.next = Guide(_bare_copy(self.pipeline.unet), state.step)

    def state_dict(self) -> dict[str, Tensor]:
        return guide_tensors(self.next)

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.next = restored_guide(self.pipeline.unet, tensors)


def guide_tensors(guide: Guide | None) -> dict[str, Tensor]:
    return {"steps": torch.tensor(guide.steps), **guide.unet.state_dict()} if guide else {}


def restored_guide(like: UNet2DModel, tensors: dict[str, Tensor]) -> Guide | None:
    """The reverse of `guide_tensors`."""
    if not tensors:
        return None
    unet = _bare_copy(like)
    unet.load_state_dict({name: value for name, value in tensors.items() if name != "steps"})
    return Guide(unet, int(tensors["steps"]))


def _bare_copy(unet: UNet2DModel) -> UNet2DModel:
    """On the host, and without the run's records."""
    copy = host_network(unet)
    copy.register_to_config(**{KEY: {}, "_name_or_path": ""})
    return copy
