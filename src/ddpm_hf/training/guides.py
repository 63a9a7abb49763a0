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
SOURCE_SCALE = 1.75
# A fine-tune's source, or a guide that is not told the cluster, differs from the model in overall colour too. Guidance
# at high noise would make that too strong, so it fades out between these noise-to-signal ratios.
FADE_SIGMAS = (2.0, 6.0)
# Guidance towards a cluster also adds contrast, which fainter starting noise takes away.
TEMPERATURE = 0.9


def is_kept_step(step: int, is_latent: bool) -> bool:
    """Tell whether to keep a step's average: at each doubling, or on latents from step 2,048 at every other one.

    A network of latents soon changes little, and a guide that is too like it does little.
    """
    doublings = (step // FIRST_STEP).bit_length() - 1
    is_skipped = is_latent and doublings > 3 and doublings % 2 == 0
    return step >= FIRST_STEP and step.bit_count() == 1 and not is_skipped


class GuideKeeper:
    """Takes the average at each kept step, and makes it the guide at the next.

    No kept step depends on the run's length, so the guide is the same however the run is resumed or extended.
    With `from_source`, the network as it is now, before any fine-tuning, is the guide for the whole run.
    """

    key = "callbacks/GuideKeeper.0/"  # of its state in a checkpoint

    def __init__(self, pipeline: DDPMPipeline, from_source: bool) -> None:
        self.pipeline = pipeline
        self.next: Guide | None = None
        if from_source:
            pipeline.guide = _as_guide(pipeline, 0)

    def kept_by(self, steps: float) -> int:
        """Return how many states a run of so many steps keeps."""
        return 1 if self._has_source else (steps >= FIRST_STEP) + (steps >= 2 * FIRST_STEP)

    @property
    def _has_source(self) -> bool:
        return self.pipeline.guide is not None and self.pipeline.guide.steps == 0

    def after_step(self, state: TrainState) -> None:
        if self._has_source:
            return
        if is_kept_step(state.step, self.pipeline.is_latent) and (self.next is None or self.next.steps < state.step):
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
    scale = DEFAULT_SCALE if steps else SOURCE_SCALE
    guide = Guide(unet, steps, GENTLE_SCALE if pipeline.diffusion.prediction_type == "sample" else scale)
    if pipeline.clusters or not steps:
        guide.fade = pipeline.diffusion.timestep_at(torch.tensor(FADE_SIGMAS, dtype=torch.float64) ** -2).tolist()
    if pipeline.clusters:
        guide.temperature = TEMPERATURE
    return guide
