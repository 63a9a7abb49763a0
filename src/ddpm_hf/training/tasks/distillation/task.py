"""Regression on the teacher's trajectories (after Zhou et al. 2024) with distribution matching, as a task."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ....diffusion import Diffusion
from ....hub.grids import is_safe_to_show
from ....images import grid, to_pil
from ....models.classes import ClassIndex, no_class
from ....models.conditioning import Conditioning
from ....pipeline.pipeline import DDPMPipeline
from ....pipeline.series import Series
from ....runtime.devices import map_tensors, send
from ....runtime.seeds import Purpose, addressed_generator
from ....samplers import Denoiser, run
from ....samplers.fast import default_plan, fast, solver_plan
from ...settings import RunSettings
from ..base import Batch, NetworkCall, Task
from .matching import Matching
from .student import stock_timesteps

# The teacher solves trajectories for this many batches at once, and the student goes through them so often.
POOL_BATCHES = 8
REUSES = 3
LEAST_TEACHER_STEPS = 12
TEACHER_STEPS_PER_LEVEL = 3
UNLABELLED_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class DistillSettings(RunSettings):
    """`DistillConfig`'s other fields of the same names."""

    num_inference_steps: int
    guidance_scale: float
    autoguidance_scale: float


class Trajectories(NamedTuple):
    states: Tensor  # (B, K + 1, C, H, W): the noise, and where each of the student's steps should land
    conditioning: Conditioning
    unguided: Conditioning | None


class DistillationTask(Task):
    """`levels` are the teacher's timesteps of the student's steps. A paired teacher needs `conditions`."""

    settings: DistillSettings
    further_networks = 0, 2  # the critic and its momentum

    def __init__(
        self,
        student: DDPMPipeline,
        settings: DistillSettings,
        device: torch.device,
        teacher: DDPMPipeline,
        levels: list[int],
        conditions: Any,
        identity: dict[str, Any],
    ) -> None:
        student.unet.time_proj.requires_grad_(False)  # the rows of a block must stay equal
        super().__init__(student, settings, device)
        self.teacher = teacher.to(device)
        self.levels = levels
        self.conditions = conditions
        self._identity = identity
        self.diffusion = Diffusion(teacher.diffusion.betas, student.scheduler.config.prediction_type)
        self.timesteps = send(torch.from_numpy(stock_timesteps(len(levels))), device)
        self.teacher_timesteps = _teacher_timesteps(teacher.diffusion, levels)
        self._pools: dict[int, tuple[int, Trajectories]] = {}  # by slot, with its number
        self._denoiser: Denoiser  # the teacher's, as of the last pool
        self.matching = Matching(self.teacher, self.diffusion, settings.dtype)
        self.network.add_module("critic", self.matching.critic)  # so it is optimised, synchronised and saved

    def batch(self, step: int, images_seen: int, slot: int) -> Batch:
        number, turn = divmod(step - 1, POOL_BATCHES * REUSES)
        if slot not in self._pools or self._pools[slot][0] != number:
            self._pools[slot] = number, self._solve(number, slot)
        size = self.settings.train_batch_size
        generator = addressed_generator(Purpose.ORDER, self.settings.seed, number, turn // POOL_BATCHES, slot)
        order = torch.randperm(POOL_BATCHES * size, generator=generator).view(POOL_BATCHES, size)
        rows = send(order[turn % POOL_BATCHES], self.device)
        trajectories = map_tensors(lambda tensor: tensor[rows], self._pools[slot][1])
        return Batch((trajectories, self.matching.timesteps(size), torch.randn_like(trajectories.states[:, 0])))

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        """Each step starts from the student's own last state, so it learns to mend that state's errors."""
        (states, conditioning, unguided), matching_t, noise = batch.rows
        x = states[:, 0]
        errors = []
        for index, (t, t_next) in enumerate(zip(self.levels, [*self.levels[1:], -1])):
            x = x.detach()
            output = network(x, self.timesteps[index].expand(len(x)), conditioning)
            x = self.diffusion.ddim_step(self.diffusion.predict(output, x, t).x0, x, t, t_next)
            errors.append((x - states[:, index + 1]).abs().mean())
        teacher = replace(self._denoiser, conditioning=conditioning, unguided=unguided)
        return torch.stack(errors).sum() + self.matching.loss(x, matching_t, noise, teacher)

    def identity(self) -> dict[str, Any]:
        return self._identity

    def preview(self) -> Image.Image:
        if self.conditions is None:
            return super().preview()
        count = min(self.settings.eval_batch_size, len(self.conditions))
        labels = [ClassIndex(row) for row in range(len(self.pipeline.class_names))]
        series = Series(self.pipeline, labels=labels, conditions=self._conditions_at(torch.arange(count)))
        return grid(to_pil(series.pictures(range(count))))

    def card_grid(self, preview: Image.Image | None) -> Image.Image | None:
        return super().card_grid(preview) if is_safe_to_show(self.pipeline) else None

    def _conditions_at(self, indices: Tensor) -> Tensor:
        return self.conditions.batch(indices.numpy())

    @torch.no_grad()
    def _solve(self, number: int, slot: int) -> Trajectories:
        teacher, settings = self.teacher, self.settings
        count = POOL_BATCHES * settings.train_batch_size
        generator = addressed_generator(Purpose.TRAJECTORIES, settings.seed, number, slot)
        noise = send(torch.randn(count, *teacher.sample_shape, generator=generator), self.device)
        images = None
        if self.conditions is not None:
            images = (self._conditions_at(torch.randint(len(self.conditions), (count,), generator=generator)) + 1) / 2
        labels = self._labels(count, generator)
        self._denoiser = denoiser = teacher.denoiser(
            count, settings.precision, labels, settings.guidance_scale, images, settings.autoguidance_scale
        )
        sampler = fast(teacher.diffusion, solver_plan(teacher.diffusion, self.teacher_timesteps))
        landings = [*self.teacher_timesteps[1:], -1]
        wanted = {*self.levels[1:], -1}
        states = [step.x for step in run(denoiser, sampler, noise) if landings[step.index] in wanted]
        return Trajectories(torch.stack([noise, *states], dim=1), denoiser.conditioning, denoiser.unguided)

    def _labels(self, count: int, generator: torch.Generator) -> list[ClassIndex | None] | None:
        classes = len(self.teacher.class_names)
        if not classes:
            return None
        rows = torch.randint(classes, (count,), generator=generator).tolist()
        share = 0 if no_class(self.teacher.unet) is None else UNLABELLED_SHARE
        is_unlabelled = (torch.rand(count, generator=generator) < share).tolist()
        return [None if unlabelled else ClassIndex(row) for row, unlabelled in zip(rows, is_unlabelled)]


def _teacher_timesteps(diffusion: Diffusion, levels: list[int]) -> list[int]:
    """The fast sampler's, moved so that they pass through the student's levels."""
    count = max(LEAST_TEACHER_STEPS, TEACHER_STEPS_PER_LEVEL * len(levels))
    start, *rest = default_plan(diffusion, count, len(diffusion) - 1).timesteps
    replaced = {min(rest, key=lambda t: abs(t - level)) for level in levels[1:]}
    return sorted({start, *rest} - replaced | {*levels[1:]}, reverse=True)
