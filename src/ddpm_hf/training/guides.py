"""Keeping an earlier state of the run as its model's guide."""

import torch
from torch import Tensor

from ..models.guide import DEFAULT_SCALE, Guide
from ..models.info import KEY
from ..pipeline.pipeline import DDPMPipeline
from .callbacks import TrainState
from .checkpoints import host_network

FIRST_STEP = 256  # earlier states are too unlike the later ones
# A young network that predicts the picture blurs it at every noise level, so a strong push away from it rings.
GENTLE_SCALE = 1.5


class GuideKeeper:
    """Takes the average at each power of two, and makes it the guide at the next.

    So the guide has had between a quarter and a half of the steps, however the run is resumed or extended.
    """

    key = "callbacks/GuideKeeper.0/"  # of its state in a checkpoint

    def __init__(self, pipeline: DDPMPipeline) -> None:
        self.pipeline = pipeline
        self.next: Guide | None = None

    def after_step(self, state: TrainState) -> None:
        is_due = state.step >= FIRST_STEP and state.step.bit_count() == 1
        if is_due and (self.next is None or self.next.steps < state.step):
            self.pipeline.guide = self.next
            self.next = _as_guide(self.pipeline, state.step)

    def state_dict(self) -> dict[str, Tensor]:
        return guide_tensors(self.next)

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.next = restored_guide(self.pipeline, tensors)


def guide_tensors(guide: Guide | None) -> dict[str, Tensor]:
    return {"steps": torch.tensor(guide.steps), **guide.unet.state_dict()} if guide else {}


def restored_guide(pipeline: DDPMPipeline, tensors: dict[str, Tensor]) -> Guide | None:
    """Reverse `guide_tensors`."""
    if not tensors:
        return None
    guide = _as_guide(pipeline, int(tensors["steps"]))
    guide.unet.load_state_dict({name: value for name, value in tensors.items() if name != "steps"})
    return guide


def _as_guide(pipeline: DDPMPipeline, steps: int) -> Guide:
    """Copy the network to the host, without the run's records."""
    unet = host_network(pipeline.unet)
    unet.register_to_config(**{KEY: {}, "_name_or_path": ""})
    return Guide(unet, steps, GENTLE_SCALE if pipeline.diffusion.prediction_type == "sample" else DEFAULT_SCALE)
