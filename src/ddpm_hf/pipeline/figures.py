"""The paper's figures and its bound. Each function is also a method of the pipeline.

Here t counts noising steps as the paper does, from 0 (clean) to T.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor

from .. import likelihood
from ..errors import InputError, check_range
from ..images import Given, grid, read_batch, to_pil
from ..runs import plots
from ..samplers import Denoiser, Noise, Sampler, final
from . import chains
from .chains import Generators

if TYPE_CHECKING:
    from .pipeline import DDPMPipeline


def forward_process(
    pipe: "DDPMPipeline", image: Given, num_frames: int = 11, generator: Generators = None
) -> Image.Image:
    """One trajectory of q for each `image`, as a row of `num_frames` from the picture to noise."""
    check_range("num_frames", num_frames, 2, whole=True)
    diffusion = pipe.diffusion
    frames = [_read(pipe, image)]
    noise = chains.noise_source(pipe, generator, len(frames[0]))
    levels = torch.linspace(-1, len(diffusion) - 1, num_frames).round().long()
    for before, t in zip(levels, levels[1:]):
        frames.append(diffusion.q_sample(frames[-1], t, noise(frames[-1]), t_from=before))
    return _table(pipe, frames)


def progressive(
    pipe: "DDPMPipeline",
    batch_size: int = 4,
    generator: Generators = None,
    num_inference_steps: int | None = None,
    num_frames: int = 12,
    gif: str | Path | None = None,
) -> Image.Image:
    """For each of `batch_size` samples, a row of `num_frames` estimates x̂_0 along the chain (figure 6).

    `gif` names a file for the same as an animation.
    """
    check_range("batch_size", batch_size, 1, whole=True)
    check_range("num_frames", num_frames, 2, whole=True)
    noise = chains.noise_source(pipe, generator, batch_size)
    x = chains.starting_noise(pipe, batch_size, noise)
    denoiser = pipe.denoiser(batch_size)
    sampler = _sampler_from(pipe, len(pipe.diffusion), num_inference_steps, noise, denoiser)
    shown = torch.linspace(0, len(sampler.timesteps) - 1, num_frames).round().tolist()
    steps = chains.take_steps(pipe, denoiser, sampler, x)
    frames = [step.x0 for step in steps if step.index in shown and step.x0 is not None]
    if gif is not None:
        sheets = [grid(to_pil(pipe.decode(frame))) for frame in frames]
        pauses = [200] * (len(sheets) - 1) + [1500]
        sheets[0].save(Path(gif).expanduser(), save_all=True, append_images=sheets[1:], duration=pauses, loop=0)
    return _table(pipe, frames)


def shared_latents(
    pipe: "DDPMPipeline",
    branch_at: Sequence[int] | None = None,
    num_branches: int = 4,
    generator: torch.Generator | None = None,
    num_inference_steps: int | None = None,
) -> Image.Image:
    """For each t in `branch_at`, a row of one chain's x_t and `num_branches` samples that go on from it (figure 7)."""
    check_range("num_branches", num_branches, 1, whole=True)
    total = len(pipe.diffusion)
    branch_at = branch_at or [max(1, total * quarter // 4) for quarter in (4, 3, 2, 1)]
    for t in branch_at:
        check_range("branch_at", t, 1, total, whole=True)
    noise = chains.noise_source(pipe, generator, 1)
    states = [chains.starting_noise(pipe, 1, noise)]
    denoiser = pipe.denoiser(1)
    trunk = _sampler_from(pipe, total, num_inference_steps, noise, denoiser)
    states += [step.x for step in chains.take_steps(pipe, denoiser, trunk, states[0])]
    rows = []
    for t in branch_at:
        index = min(range(len(trunk.timesteps)), key=lambda i: abs(trunk.timesteps[i] + 1 - t))
        copies = states[index].expand(num_branches, -1, -1, -1)
        rows += [states[index], _denoise(pipe, copies, trunk.timesteps[index] + 1, num_inference_steps, noise)]
    return grid(to_pil(pipe.decode(torch.cat(rows))), num_branches + 1)


def interpolate(
    pipe: "DDPMPipeline",
    first: Given,
    second: Given,
    t: int | None = None,
    num_frames: int = 9,
    generator: torch.Generator | None = None,
    num_inference_steps: int | None = None,
) -> Image.Image:
    """A row from `first` to `second`, through `num_frames` mixes of their x_t that share all noise (figure 8).

    `t` is half way by default.
    """
    t = len(pipe.diffusion) // 2 if t is None else t
    check_range("t", t, 1, len(pipe.diffusion), whole=True)
    check_range("num_frames", num_frames, 2, whole=True)
    ends = torch.cat([_read(pipe, first), _read(pipe, second)])
    if len(ends) != 2:
        raise InputError(f"interpolate takes two pictures; got {len(ends)}")
    noise = chains.noise_source(pipe, generator, 1)

    def shared_noise(like: Tensor) -> Tensor:
        return noise(like[:1]).expand_as(like)

    noisy = pipe.diffusion.q_sample(ends, t - 1, shared_noise(ends))
    shares = torch.linspace(0, 1, num_frames, device=ends.device).view(-1, 1, 1, 1)
    mixes = _denoise(pipe, torch.lerp(noisy[0], noisy[1], shares), t, num_inference_steps, shared_noise)
    return grid(to_pil(pipe.decode(torch.cat([ends[:1], mixes, ends[1:]]))), num_frames + 2)


def bits_per_dim(
    pipe: "DDPMPipeline",
    images: Given,
    exact: bool = False,
    seed: int = 0,
    precision: str = "auto",
    class_labels: Any = None,
) -> likelihood.Bound:
    """The variational bound on 8-bit `images`: an unbiased estimate from `seed`, or if `exact` the sum over every t.

    `precision` and `class_labels` are as in a call of the pipeline.
    """
    check_has_bound(pipe)
    x0 = _read(pipe, images)
    estimator = likelihood.Estimator(pipe.diffusion, exact, seed)
    denoiser = pipe.denoiser(len(x0), precision, class_labels)
    return estimator.summarise(estimator.measure(denoiser, x0, range(len(x0))))


def check_has_bound(pipe: "DDPMPipeline") -> None:
    pipe.check_is_diffusion("give a likelihood")
    if pipe.pairing:
        raise InputError("a paired model has no bpd; its scores are psnr and fd_dinov2")
    if pipe.is_latent:
        raise InputError("a latent model has no bpd: its bound is on latents, and says nothing about pixels")


def plot_rate_distortion(pipe: "DDPMPipeline", images: Given, **options: Any) -> Image.Image:
    """Figure 5 for `images`; `options` are those of `bits_per_dim`."""
    return plots.rate_distortion(bits_per_dim(pipe, images, **options).rate_distortion)


def plot_loss(run_folder: str | Path, *others: str | Path) -> Image.Image:
    """Training and held-out loss from the log in `run_folder`, beside those of any `others`."""
    return plots.loss([Path(folder) for folder in (run_folder, *others)])


def _read(pipe: "DDPMPipeline", images: Given) -> Tensor:
    return pipe.encode(read_batch(images, pipe.picture_shape, pipe.encoding.ranges))


def _sampler_from(pipe: "DDPMPipeline", t: int, steps: int | None, noise: Noise, denoiser: Denoiser) -> Sampler:
    """The part below `t` of a random chain of `steps`."""
    total = len(pipe.diffusion)
    count = chains.step_count(pipe, steps)
    name = "ddpm" if count == total else "fast"
    return chains.make_sampler(pipe, name, -(-count * t // total), t - 1, noise, denoiser, memoryless=True)


def _denoise(pipe: "DDPMPipeline", x: Tensor, t: int, steps: int | None, noise: Noise) -> Tensor:
    denoiser = pipe.denoiser(len(x))
    return final(chains.take_steps(pipe, denoiser, _sampler_from(pipe, t, steps, noise, denoiser), x))


def _table(pipe: "DDPMPipeline", columns: list[Tensor]) -> Image.Image:
    return grid(to_pil(pipe.decode(torch.stack(columns, dim=1).flatten(0, 1))), len(columns))
