"""The paper's figures and its bound. Each public function is a method of `DDPMPipeline`.

Here t counts noising steps as the paper does, from 0 (clean) to T.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from .. import likelihood
from ..errors import InputError, check_range
from ..images import Given, grid, read_batch
from ..runs import plots
from ..samplers import Noise, Step, ancestral, final
from .base import BasePipeline, Generators


def forward_process(
    pipe: BasePipeline, image: Given, num_frames: int = 11, generator: Generators = None
) -> Image.Image:
    """Draw one trajectory of q for each `image`, as a row of `num_frames` from the picture to noise."""
    check_range("num_frames", num_frames, 2, whole=True)
    diffusion = pipe.diffusion
    frames = [_read(pipe, image)]
    noise = pipe.noise_source(generator, len(frames[0]))
    levels = torch.linspace(-1, len(diffusion) - 1, num_frames).round().long()
    for before, t in zip(levels, levels[1:]):
        frames.append(diffusion.q_sample(frames[-1], t, noise(frames[-1]), t_from=before))
    return _table(pipe, frames)


def progressive(
    pipe: BasePipeline,
    batch_size: int = 4,
    generator: Generators = None,
    num_inference_steps: int | None = None,
    num_frames: int = 12,
    gif: str | Path | None = None,
) -> Image.Image:
    """Draw a row of `num_frames` estimates x̂_0 along the chain for each of `batch_size` samples (figure 6).

    `gif` names a file for the same as an animation.
    """
    check_range("batch_size", batch_size, 1, whole=True)
    check_range("num_frames", num_frames, 2, whole=True)
    noise = pipe.noise_source(generator, batch_size)
    x = pipe.starting_noise(batch_size, noise)
    steps = _denoise(pipe, x, len(pipe.diffusion), num_inference_steps, noise)
    shown = torch.linspace(0, pipe.step_count(num_inference_steps) - 1, num_frames).round().tolist()
    frames = [step.x0 for step in steps if step.index in shown and step.x0 is not None]
    if gif is not None:
        grids = [grid(pipe.to_pil(pipe.decode(frame))) for frame in frames]
        pauses = [200] * (len(grids) - 1) + [1500]  # in milliseconds
        grids[0].save(Path(gif).expanduser(), save_all=True, append_images=grids[1:], duration=pauses, loop=0)
    return _table(pipe, frames)


def shared_latents(
    pipe: BasePipeline,
    branch_at: Sequence[int] | None = None,
    num_branches: int = 4,
    generator: torch.Generator | None = None,
    num_inference_steps: int | None = None,
) -> Image.Image:
    """Draw a row for each t in `branch_at`: one chain's x_t, and `num_branches` samples from there (figure 7)."""
    check_range("num_branches", num_branches, 1, whole=True)
    total = len(pipe.diffusion)
    branch_at = branch_at or [max(1, total * quarter // 4) for quarter in (4, 3, 2, 1)]
    for t in branch_at:
        check_range("branch_at", t, 1, total, whole=True)
    noise = pipe.noise_source(generator, 1)
    start = pipe.starting_noise(1, noise)
    trunk = list(_denoise(pipe, start, total, num_inference_steps, noise))
    states = [start, *(step.x for step in trunk)]
    rows = []
    for t in branch_at:
        fork = min(trunk, key=lambda step: abs(step.t + 1 - t))
        copies = states[fork.index].expand(num_branches, -1, -1, -1)
        rows += [states[fork.index], final(_denoise(pipe, copies, fork.t + 1, num_inference_steps, noise))]
    return grid(pipe.to_pil(pipe.decode(torch.cat(rows))), num_branches + 1)


def interpolate(
    pipe: BasePipeline,
    first: Given,
    second: Given,
    t: int | None = None,
    num_frames: int = 9,
    generator: torch.Generator | None = None,
    num_inference_steps: int | None = None,
) -> Image.Image:
    """Draw a row from `first` to `second`, through `num_frames` mixes of their x_t that share all noise (figure 8).

    `t` is half way by default.
    """
    t = len(pipe.diffusion) // 2 if t is None else t
    check_range("t", t, 1, len(pipe.diffusion), whole=True)
    check_range("num_frames", num_frames, 2, whole=True)
    ends = torch.cat([_read(pipe, first), _read(pipe, second)])
    if len(ends) != 2:
        raise InputError(f"interpolate takes two pictures; got {len(ends)}")
    noise = pipe.noise_source(generator, 1)

    def shared_noise(like: Tensor) -> Tensor:
        return noise(like[:1]).expand_as(like)

    noisy = pipe.diffusion.q_sample(ends, t - 1, shared_noise(ends))
    shares = torch.linspace(0, 1, num_frames, device=ends.device).view(-1, 1, 1, 1)
    mixes = final(_denoise(pipe, torch.lerp(noisy[0], noisy[1], shares), t, num_inference_steps, shared_noise))
    return grid(pipe.to_pil(pipe.decode(torch.cat([ends[:1], mixes, ends[1:]]))), num_frames + 2)


def bits_per_dim(
    pipe: BasePipeline,
    images: Given,
    exact: bool = False,
    seed: int = 0,
    precision: str = "auto",
    class_labels: Any = None,
) -> likelihood.Bound:
    """Return the variational bound on 8-bit `images`: estimated from `seed`, or if `exact` summed over every t.

    `precision` and `class_labels` are as in a call of the pipeline.
    """
    if pipe.why_no_bound:
        raise InputError(pipe.why_no_bound)
    x0 = _read(pipe, images)
    estimator = likelihood.Estimator(pipe.diffusion, exact, seed)
    denoiser = pipe.denoiser(len(x0), precision, class_labels)
    return estimator.summarise(estimator.measure(denoiser, x0, range(len(x0))))


def plot_rate_distortion(pipe: BasePipeline, images: Given, **options: Any) -> Image.Image:
    """Plot figure 5 for `images`; `options` are those of `bits_per_dim`."""
    return plots.rate_distortion(bits_per_dim(pipe, images, **options).rate_distortion)


def plot_loss(run_folder: str | Path, *others: str | Path) -> Image.Image:
    """Plot the training and held-out loss from the log in `run_folder`, beside those of any `others`."""
    return plots.loss([Path(folder) for folder in (run_folder, *others)])


def _read(pipe: BasePipeline, images: Given) -> Tensor:
    return pipe.encode(read_batch(images, pipe.picture_shape, pipe.encoding.ranges))


def _table(pipe: BasePipeline, columns: list[Tensor]) -> Image.Image:
    return grid(pipe.to_pil(pipe.decode(torch.stack(columns, dim=1).flatten(0, 1))), len(columns))


def _denoise(pipe: BasePipeline, x: Tensor, t: int, steps: int | None, noise: Noise) -> Iterator[Step]:
    """Walk the part below `t` of the paper's chain in `steps`. Long strides take β̃, since β is far too noisy there."""
    total, count = len(pipe.diffusion), pipe.step_count(steps)
    diffusion = pipe.diffusion if count == total else pipe.diffusion.with_small_variance()
    timesteps = pipe.timesteps_from(t - 1, math.ceil(count * t / total))
    return pipe.take_steps(pipe.denoiser(len(x)), ancestral(diffusion, timesteps, noise), x)
