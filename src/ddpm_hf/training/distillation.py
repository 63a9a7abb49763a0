"""Regression on the teacher's trajectories (after Zhou et al. 2024) with distribution matching, as a task."""

import copy
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..config.training import DistillConfig
from ..diffusion import Diffusion
from ..diffusion.process import per_picture
from ..hub.grids import is_safe_to_show
from ..images import grid, to_unit
from ..models.classes import ClassIndex, every_class, no_class
from ..models.clusters import CLUSTER_DROPOUT
from ..models.conditioning import Conditioning
from ..models.execution import TrainableUNet
from ..models.verdict import record_verdict
from ..pipeline.pipeline import DDPMPipeline
from ..pipeline.sample import Series
from ..runtime.devices import map_tensors, send
from ..runtime.seeds import Purpose, addressed_generator
from ..samplers import Denoiser, run
from ..samplers.fast import default_plan, fast, solver_plan
from .callbacks import TrainState
from .run import Run
from .student import stock_timesteps
from .task import Batch, NetworkCall, Task

# The teacher solves trajectories for this many batches at once, and the student goes through them so often.
POOL_BATCHES = 8
REUSES = 3
LEAST_TEACHER_STEPS = 12
TEACHER_STEPS_PER_LEVEL = 3
UNLABELLED_SHARE = 0.1


class Trajectories(NamedTuple):
    states: Tensor  # (B, K + 1, C, H, W): the noise, and where each of the student's steps should land
    conditioning: Conditioning
    unguided: Conditioning | None


class DistillationTask(Task):
    """`levels` are the teacher's timesteps of the student's steps. A paired teacher needs `conditions`."""

    config: DistillConfig
    further_networks = 2  # the critic and its momentum

    def __init__(
        self,
        student: DDPMPipeline,
        run: Run[DistillConfig],
        teacher: DDPMPipeline,
        levels: list[int],
        conditions: Any,
        identity: dict[str, Any],
    ) -> None:
        student.unet.time_proj.requires_grad_(False)  # the rows of a block must stay equal
        super().__init__(student, run)
        self.teacher = teacher.to(self.device)
        self.levels = levels
        self.conditions = conditions
        self._identity = identity
        self.diffusion = Diffusion(teacher.diffusion.betas, student.scheduler.config.prediction_type)
        self.timesteps = send(torch.from_numpy(stock_timesteps(len(levels))), self.device)
        self.teacher_timesteps = _teacher_timesteps(teacher.diffusion, levels)
        self._pools: dict[int, tuple[int, Trajectories]] = {}  # by pass, with its number
        self._denoiser: Denoiser  # the teacher's, as of the last pool
        self.matching = Matching(self.teacher, self.diffusion, self.dtype)
        self.network.add_module("critic", self.matching.critic)  # so it is optimised, synchronised and saved

    def batch(self, step: int, images_seen: int, pass_index: int) -> Batch:
        number, turn = divmod(step - 1, POOL_BATCHES * REUSES)
        if pass_index not in self._pools or self._pools[pass_index][0] != number:
            self._pools[pass_index] = number, self._solve(number, pass_index)
        size = self.config.train_batch_size
        generator = addressed_generator(Purpose.ORDER, self.config.seed, number, turn // POOL_BATCHES, pass_index)
        order = torch.randperm(POOL_BATCHES * size, generator=generator).view(POOL_BATCHES, size)
        rows = send(order[turn % POOL_BATCHES], self.device)
        trajectories = map_tensors(lambda tensor: tensor[rows], self._pools[pass_index][1])
        return Batch((trajectories, self.matching.timesteps(size), torch.randn_like(trajectories.states[:, 0])))

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        """Return both losses. Each step starts from the student's own last state, so it learns to mend its errors."""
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

    def record_progress(self, state: TrainState) -> None:
        super().record_progress(state)
        if verdict := self.pipeline.info.history.copies:  # the teacher's, which follows the student's weights
            record_verdict(self.pipeline, verdict)

    def preview(self) -> Image.Image:
        if self.conditions is None:
            return super().preview()
        count = min(self.config.eval_batch_size, len(self.conditions))
        labels = every_class(self.pipeline.unet)
        series = Series(self.pipeline, labels=labels, conditions=self.conditions.batch(np.arange(count)))
        return grid(self.pipeline.to_pil(series.pictures(range(count))))

    def card_grid(self, preview: Image.Image | None) -> Image.Image | None:
        return super().card_grid(preview) if is_safe_to_show(self.pipeline) else None

    @torch.no_grad()
    def _solve(self, number: int, pass_index: int) -> Trajectories:
        teacher, config = self.teacher, self.config
        count = POOL_BATCHES * config.train_batch_size
        generator = addressed_generator(Purpose.TRAJECTORIES, config.seed, number, pass_index)
        noise = send(torch.randn(count, *teacher.sample_shape, generator=generator), self.device)
        images = None
        if self.conditions is not None:
            chosen = torch.randint(len(self.conditions), (count,), generator=generator)
            images = to_unit(self.conditions.batch(chosen.numpy()))
        labels = self._labels(count, generator)
        denoiser = teacher.denoiser(
            count, config.precision, labels, config.guidance_scale, images, config.autoguidance_scale, noise
        )
        if (cluster := denoiser.conditioning.cluster) is not None:  # a bare call in stock diffusers tells it none
            cluster *= send(torch.rand(count, 1, generator=generator) >= CLUSTER_DROPOUT, self.device)
        self._denoiser = denoiser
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
    """Return the fast sampler's timesteps, moved so that they pass through the student's levels."""
    count = max(LEAST_TEACHER_STEPS, TEACHER_STEPS_PER_LEVEL * len(levels))
    start, *rest = default_plan(diffusion, count, len(diffusion) - 1).timesteps
    replaced = {min(rest, key=lambda t: abs(t - level)) for level in levels[1:]}
    return sorted({start, *rest} - replaced | {*levels[1:]}, reverse=True)


# The noise-to-signal ratios at which the two are compared. The lowest show up specks in flat areas.
LEAST_SIGMA = 0.03
MOST_SIGMA = 5.0


class Matching:
    """Distribution matching (Yin et al. 2024): the student's pictures, taken together, should look like the teacher's.

    Regression alone blurs whatever the student cannot place exactly. Here a critic, which starts as the teacher, learns
    to denoise the student's pictures. Where its estimate differs from the teacher's, the difference is the gradient of
    KL(student ‖ teacher). The critic's output is read by `diffusion`.
    """

    def __init__(self, teacher: DDPMPipeline, diffusion: Diffusion, dtype: torch.dtype) -> None:
        self.critic = TrainableUNet(copy.deepcopy(teacher.unet).train(), dtype)
        self.critic.set_dropout(0.0)
        if teacher.clusters:
            self.critic.learn_clusters(teacher.clusters.offsets)
        self.diffusion = diffusion
        self.teacher_diffusion = teacher.diffusion

    def timesteps(self, count: int) -> Tensor:
        """Draw timesteps evenly spaced in log σ under one random shift, on the host."""
        quantiles = (torch.arange(count, dtype=torch.float64) + torch.rand(())) / count
        sigmas = LEAST_SIGMA * torch.exp(quantiles * math.log(MOST_SIGMA / LEAST_SIGMA))
        return self.diffusion.timestep_at(sigmas**-2)

    def loss(self, x0: Tensor, t: Tensor, noise: Tensor, teacher: Denoiser) -> Tensor:
        """Sum the student's loss and the critic's, for the student's pictures `x0`. Each moves only its own."""
        fixed = x0.detach()
        x_t = self.diffusion.q_sample(fixed, t, noise)
        output = self.critic(x_t, send(t, x_t.device), teacher.conditioning)
        fake = self.diffusion.predict(output[:, : x0.shape[1]], x_t, t).x0
        critic_loss = (per_picture(1 + self.diffusion.snr(t), x0) * (fake - fixed).square()).mean()  # the error in v

        real = self._teacher_estimate(teacher, x_t, t)
        size = (fixed - real).abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-4)  # evens the noise levels out
        target = fixed - (fake.detach() - real) / size
        return critic_loss + (x0 - target).square().mean() / 2

    def _teacher_estimate(self, teacher: Denoiser, x_t: Tensor, t: Tensor) -> Tensor:
        diffusion = self.teacher_diffusion
        prediction = diffusion.predict(teacher(x_t, t), x_t, t)
        # An error in μ comes out thousands of times larger.
        return (diffusion.clip(prediction) if diffusion.prediction_type == "mu" else prediction).x0
