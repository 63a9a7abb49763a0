"""The paper's figures and its bound, as methods of the pipeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from .. import likelihood, plots
from ..errors import InputError, check_range
from ..images import Given, grid, read_batch, to_pil
from ..samplers import Sampler, final
from ..samplers.chains import Noise
from .base import Generators, PipelineBase


class FigureMethods(PipelineBase):
    """Here t counts noising steps as the paper does, from 0 (clean) to T."""

    def forward_process(self, image: Given, num_frames: int = 11, generator: Generators = None) -> Image.Image:
        """A row for each picture: one trajectory of q, from the picture to noise."""
        check_range("num_frames", num_frames, 2, whole=True)
        diffusion, frames = self.diffusion, [self._read(image)]
        noise = self._noise(generator, len(frames[0]))
        levels = torch.linspace(-1, len(diffusion) - 1, num_frames).round().long()
        for before, t in zip(levels, levels[1:]):
            frames.append(diffusion.q_sample(frames[-1], t, noise(frames[-1]), t_from=before))
        return _table(frames)

    def progressive(
        self,
        batch_size: int = 4,
        generator: Generators = None,
        num_inference_steps: int | None = None,
        num_frames: int = 12,
        gif: str | Path | None = None,
    ) -> Image.Image:
        """A row for each sample: x̂_0 along the chain (figure 6). `gif` names a file for the animation."""
        check_range("batch_size", batch_size, 1, whole=True)
        check_range("num_frames", num_frames, 2, whole=True)
        noise = self._noise(generator, batch_size)
        x = self._start(None, batch_size, noise)
        chain = self._chain_from(len(self.diffusion), num_inference_steps, noise)
        shown = torch.linspace(0, len(chain.timesteps) - 1, num_frames).round().tolist()
        steps = self._steps(self.denoiser(batch_size), chain, x)
        frames = [step.x0 for step in steps if step.index in shown and step.x0 is not None]
        if gif is not None:
            sheets = [grid(to_pil(frame)) for frame in frames]
            pauses = [200] * (len(sheets) - 1) + [1500]
            sheets[0].save(Path(gif).expanduser(), save_all=True, append_images=sheets[1:], duration=pauses, loop=0)
        return _table(frames)

    def shared_latents(
        self,
        branch_at: Sequence[int] | None = None,
        num_branches: int = 4,
        generator: torch.Generator | None = None,
        num_inference_steps: int | None = None,
    ) -> Image.Image:
        """A row for each t: one chain's x_t, then samples that all continue from it (figure 7)."""
        check_range("num_branches", num_branches, 1, whole=True)
        total, noise = len(self.diffusion), self._noise(generator, 1)
        branch_at = branch_at or [max(1, total * quarter // 4) for quarter in (4, 3, 2, 1)]
        for t in branch_at:
            check_range("branch_at", t, 1, total, whole=True)
        states = [self._start(None, 1, noise)]
        trunk = self._chain_from(total, num_inference_steps, noise)
        states += [step.x for step in self._steps(self.denoiser(1), trunk, states[0])]
        rows = []
        for t in branch_at:
            index = min(range(len(trunk.timesteps)), key=lambda i: abs(trunk.timesteps[i] + 1 - t))
            copies = states[index].expand(num_branches, -1, -1, -1)
            rows += [states[index], self._decode(copies, trunk.timesteps[index] + 1, num_inference_steps, noise)]
        return grid(to_pil(torch.cat(rows)), num_branches + 1)

    def interpolate(
        self,
        first: Given,
        second: Given,
        t: int | None = None,
        num_frames: int = 9,
        generator: torch.Generator | None = None,
        num_inference_steps: int | None = None,
    ) -> Image.Image:
        """The two pictures, and between them mixes of their x_t, all decoded with the same noise (figure 8)."""
        t = len(self.diffusion) // 2 if t is None else t
        check_range("t", t, 1, len(self.diffusion), whole=True)
        check_range("num_frames", num_frames, 2, whole=True)
        ends, draw = torch.cat([self._read(first), self._read(second)]), self._noise(generator, 1)
        if len(ends) != 2:
            raise InputError(f"interpolate takes two pictures; got {len(ends)}")

        def shared(like: Tensor) -> Tensor:
            return draw(like[:1]).expand_as(like)

        noisy = self.diffusion.q_sample(ends, t - 1, shared(ends))
        mixes = torch.lerp(noisy[0], noisy[1], torch.linspace(0, 1, num_frames, device=ends.device).view(-1, 1, 1, 1))
        decoded = self._decode(mixes, t, num_inference_steps, shared)
        return grid(to_pil(torch.cat([ends[:1], decoded, ends[1:]])), num_frames + 2)

    def bits_per_dim(
        self, images: Given, exact: bool = False, seed: int = 0, precision: str = "auto", class_labels: Any = None
    ) -> likelihood.Bound:
        """The variational bound on 8-bit pictures: an unbiased estimate, or with `exact` the sum over every t."""
        x0 = self._read(images)
        estimator = likelihood.Estimator(self.diffusion, exact, seed)
        return estimator.summarise(
            estimator.measure(self.denoiser(len(x0), precision, class_labels), x0, range(len(x0)))
        )

    def plot_rate_distortion(self, images: Given, **options: Any) -> Image.Image:
        """Figure 5 for these pictures; `options` are those of `bits_per_dim`."""
        return plots.rate_distortion(self.bits_per_dim(images, **options).rate_distortion)

    @staticmethod
    def plot_loss(run_folder: str | Path) -> Image.Image:
        """Training and held-out loss from a run's log."""
        return plots.loss(Path(run_folder))

    def _read(self, images: Given) -> Tensor:
        return read_batch(images, self.picture_shape, self.encoding.ranges).float().to(self._execution_device)

    def _chain_from(self, t: int, num_inference_steps: int | None, noise: Noise) -> Sampler:
        total, count = len(self.diffusion), self._step_count(num_inference_steps)
        return self._chain("ddpm" if count == total else "quiet", -(-count * t // total), t - 1, noise)

    def _decode(self, x: Tensor, t: int, num_inference_steps: int | None, noise: Noise) -> Tensor:
        return final(self._steps(self.denoiser(len(x)), self._chain_from(t, num_inference_steps, noise), x))


def _table(columns: list[Tensor]) -> Image.Image:
    return grid(to_pil(torch.stack(columns, dim=1).flatten(0, 1)), len(columns))
