"""Distribution matching (Yin et al. 2024): the student's pictures, taken together, should look like the teacher's.

Regression alone blurs whatever the student cannot place exactly. Here a critic learns to denoise the student's
pictures. Where its estimate differs from the teacher's, the difference is the gradient of KL(student ‖ teacher).
"""

import copy
import math

import torch
from torch import Tensor

from ....diffusion import Diffusion
from ....diffusion.process import per_picture
from ....models.execution import TrainableUNet
from ....pipeline.pipeline import DDPMPipeline
from ....runtime.devices import send
from ....samplers import Denoiser

# The noise-to-signal ratios at which the two are compared. The lowest show up specks in flat areas.
LEAST_SIGMA = 0.03
MOST_SIGMA = 5.0


class Matching:
    """The critic starts as the teacher, and its output is read by `diffusion`."""

    def __init__(self, teacher: DDPMPipeline, diffusion: Diffusion, dtype: torch.dtype) -> None:
        self.critic = TrainableUNet(copy.deepcopy(teacher.unet).train(), dtype)
        self.critic.set_dropout(0.0)
        self.diffusion = diffusion
        self.teacher_diffusion = teacher.diffusion

    def timesteps(self, count: int) -> Tensor:
        """Evenly spaced in log σ under one random shift, on the host."""
        quantiles = (torch.arange(count, dtype=torch.float64) + torch.rand(())) / count
        sigmas = LEAST_SIGMA * torch.exp(quantiles * math.log(MOST_SIGMA / LEAST_SIGMA))
        return self.diffusion.timestep_at(sigmas**-2)

    def loss(self, x0: Tensor, t: Tensor, noise: Tensor, teacher: Denoiser) -> Tensor:
        """The sum of the student's loss and the critic's, for the student's pictures `x0`. Each moves only its own."""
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
