"""A student of K steps as a stock `UNet2DModel` with a stock `DDIMScheduler`.

Stock's pipelines take no custom timesteps, and default to 1,000 steps. So the student's 1,000 timesteps fall into K
blocks. All of a block have one noise level and one row of a learned time embedding, which makes a step inside a block
the identity: 1,000 steps give the same picture as K.
"""

import copy

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel

from ..diffusion import Diffusion
from ..errors import InputError
from ..models.info import update_info
from ..pipeline.pipeline import DDPMPipeline

TIMESTEPS = 1000
# Stock's last step may land on timestep 0 and not past it, so that one is all but clean.
CLEAN_ALPHA_BAR = 1 - 2**-23
MOST_STEPS_CHECKED = 250
# The noise-to-signal ratios of a student's first and last steps: with more steps, it starts higher and ends lower.
# Three steps look at σ = 8.7, 1.8 and 0.38. These are empirical, and stored students depend on them.
FIRST_SIGMA, FIRST_SIGMA_PER_STEP, ONE_STEP_SIGMA = 6.0, 0.9, 5.0
LAST_SIGMA, LAST_SIGMA_POWER = 2.6, 1.75


def teacher_levels(diffusion: Diffusion, count: int) -> list[int]:
    """Choose the teacher's timesteps at which the student looks, evenly spaced in log σ.

    The student takes pure noise for the first. That is less noisy than the teacher's start, so that it tells the
    network more of the picture that it stands for.
    """
    first = FIRST_SIGMA + FIRST_SIGMA_PER_STEP * count if count > 1 else ONE_STEP_SIGMA
    last = LAST_SIGMA / count**LAST_SIGMA_POWER if count > 1 else first
    log_sigmas = -0.5 * diffusion.snr(torch.arange(len(diffusion))).log().numpy()
    levels = [int(np.abs(log_sigmas - np.log(sigma)).argmin()) for sigma in np.geomspace(first, last, count)]
    if len(set(levels)) < count:
        raise InputError(f"the teacher's {len(diffusion)} timesteps are too few for a student of {count} steps")
    return levels


def stock_timesteps(count: int) -> np.ndarray:
    """Return the timesteps that a trailing `DDIMScheduler` visits."""
    return np.arange(TIMESTEPS, 0, -TIMESTEPS / count).round().astype(int)[:count] - 1


def blocks(count: int) -> np.ndarray:
    """Return, for each timestep, the student's step that it belongs to.

    At N steps stock's DDIM steps from t to t - T // N, which may lie above the next timestep that it visits. An edge
    between those two would be crossed twice, so edges go where that happens for the fewest and largest N.
    """
    harm = np.zeros(TIMESTEPS)
    for steps in range(count, MOST_STEPS_CHECKED):
        visited = stock_timesteps(steps)
        for landed, following in zip(visited - TIMESTEPS // steps, visited[1:]):
            harm[following:landed] += 1 / steps
    stride = TIMESTEPS // count
    lowest = stock_timesteps(count)[:-1] - stride
    tops = [low + int(harm[low : low + stride // 4].argmin()) for low in lowest]
    return (np.arange(TIMESTEPS)[:, None] <= np.array(tops, dtype=int)).sum(1)


def new_student(teacher: DDPMPipeline, levels: list[int]) -> DDPMPipeline:
    """Make a student that starts with the teacher's function at `levels`, less any learned variance."""
    diffusion, channels = teacher.diffusion, teacher.sample_shape[0]
    t = torch.tensor(levels)[blocks(len(levels))]
    alpha_bar = diffusion.alpha_bar(t)
    alpha_bar[0] = CLEAN_ALPHA_BAR
    betas = 1 - alpha_bar / torch.cat([alpha_bar.new_ones(1), alpha_bar[:-1]])
    # DDIM knows no μ. Such a student starts far from its goal, and learns v.
    prediction_type = "v_prediction" if diffusion.prediction_type == "mu" else diffusion.prediction_type
    scheduler = DDIMScheduler(
        trained_betas=betas.tolist(), clip_sample=False, prediction_type=prediction_type, timestep_spacing="trailing"
    )

    changes = {"time_embedding_type": "learned", "num_train_timesteps": TIMESTEPS, "out_channels": channels}
    config = {key: value for key, value in teacher.unet.config.items() if key != "_use_default_values"}
    unet = UNet2DModel.from_config(config, dropout=0.0, **changes)
    weights = {name: value.cpu() for name, value in teacher.unet.state_dict().items()}
    weights["time_proj.weight"] = teacher.unet.time_proj(t.to(teacher.unet.device)).detach().cpu()
    for name in ("conv_out.weight", "conv_out.bias"):
        weights[name] = weights[name][:channels]
    unet.load_state_dict(weights)
    update_info(unet, published=None)
    student = DDPMPipeline(**teacher.components | {"unet": unet, "scheduler": scheduler})
    student.clusters = copy.deepcopy(teacher.clusters)
    return student
