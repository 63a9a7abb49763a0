"""`DDPMPipeline`: stock's call, and more by keyword."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
from diffusers import ImagePipelineOutput
from torch import Tensor

from .. import samplers
from ..choices import SAMPLERS, USUAL_STEPS
from ..classes import Row, as_list, class_names, label_rows
from ..errors import InputError, RunError, check_choice, check_range
from ..images import Encoding, Given, read_batch, read_masks, to_pil, to_unit
from ..notes import write_note
from ..samplers import Denoiser, Sampler, tuning
from ..samplers.repaint import repaint
from ..scheduler import DDPMScheduler
from ..seeds import Purpose, addressed_generator
from .base import Generators
from .figures import FigureMethods

OUTPUT_TYPES = ("pil", "np", "pt", "data")
DEFAULT_STRENGTH = 0.5


class DDPMPipeline(FigureMethods):
    """A drop-in for diffusers' `DDPMPipeline`. What it saves opens in stock diffusers."""

    _callback_tensor_inputs = ("latents", "pred_original_sample")

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int = 1,
        generator: Generators = None,
        num_inference_steps: int | None = None,
        output_type: str | None = "pil",
        return_dict: bool = True,
        *,
        sampler: str | None = None,
        precision: str = "auto",
        latents: Tensor | None = None,
        callback_on_step_end: Callable[..., dict[str, Any] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        class_labels: Any = None,
        guidance_scale: float = 1.0,
        image: Given | None = None,
        strength: float | None = None,
        mask_image: Given | None = None,
        resamples: int = 4,
    ) -> ImagePipelineOutput | tuple[Any]:
        """Sample pictures; docs/sampling.md describes each argument.

        Left at 1, `batch_size` follows `latents`, `class_labels`, `image` or `mask_image`.
        """
        output_type = "np" if output_type in (None, "numpy") else output_type
        check_choice("output_type", output_type, OUTPUT_TYPES)
        check_range("batch_size", batch_size, 1, whole=True)
        check_range("resamples", resamples, 1, whole=True)
        for wanted in callback_on_step_end_tensor_inputs:
            check_choice("callback_on_step_end_tensor_inputs", wanted, self._callback_tensor_inputs)
        count = self._step_count(num_inference_steps)
        known, mask, strength = self._read_edit(image, mask_image, strength)
        name = self._sampler_name(sampler, count, known is not None, mask is not None)
        batch_size = _batch_size(
            batch_size, image=known, mask_image=mask, class_labels=as_list(class_labels), latents=latents
        )
        noise = self._noise(generator, batch_size)
        denoiser = self.denoiser(batch_size, precision, class_labels, guidance_scale)

        x = self._start(latents, batch_size, noise)
        start = math.ceil(strength * self.scheduler.config.num_train_timesteps) - 1
        if known is not None and start < 0:
            return _output(known.expand_as(x), self.encoding, output_type, return_dict)
        if name is None:
            chain = samplers.foreign(self.scheduler, count, generator)
        elif name == "fast":
            chain = self._fast_sampler(denoiser, math.ceil(strength * count), start, x)
        else:
            chain = self._chain(name, math.ceil(strength * count), start, noise)
        if known is not None:
            clean = known.float().to(x.device)
            if strength < 1:
                x = self.diffusion.q_sample(clean, chain.timesteps[0], x)
            if mask is not None:
                chain = repaint(self.diffusion, chain, clean, mask.to(x.device), resamples, noise)

        x = self._run(denoiser, chain, x, callback_on_step_end, callback_on_step_end_tensor_inputs)
        if known is not None and mask is not None:
            return _output(torch.where(mask, x.cpu(), known), self.encoding, output_type, return_dict, x.device)
        return _output(x, self.encoding, output_type, return_dict)

    def sample_numbered(self, numbers: Sequence[int], seed: int, num_inference_steps: int, **options: Any) -> Any:
        """Pictures from the endless series that `seed` stands for. Each has its own noise, whatever the batch.

        Each class has a series of its own, or picture i would show the same shapes in every class.
        """
        labels = options.get("class_labels")
        rows = None if labels is None else label_rows(self.unet, labels, len(numbers))
        if rows is None:
            generators = [addressed_generator(Purpose.SAMPLE, seed, int(number)) for number in numbers]
        else:
            places = zip(numbers, rows.tolist())
            generators = [addressed_generator(Purpose.CLASS_SAMPLE, seed, int(number), row) for number, row in places]
        return self(len(generators), generators, num_inference_steps, **options)[0]

    def usual_steps(self, sampler: str) -> int:
        """The step count at which a sampler gives finished pictures."""
        return min(len(self.diffusion), USUAL_STEPS.get(sampler, len(self.diffusion)))

    @property
    def batch_size_hint(self) -> int:
        """Enough pictures at once to keep the device busy."""
        pixels = 2**16 if self._execution_device.type == "cpu" else 2**18
        return max(1, min(256, pixels // math.prod(self.picture_shape[1:])))

    @property
    def class_names(self) -> list[str]:
        return class_names(self.unet)

    @torch.no_grad()
    def tune(
        self,
        step_counts: Sequence[int] | None = None,
        num_images: int | None = None,
        seed: int = 0,
        precision: str = "auto",
    ) -> dict[int, tuning.Fit]:
        """Fit `sampler="fast"` to this model. `save_pretrained` keeps the fits, which are returned."""
        step_counts = step_counts or [count for count in tuning.USUAL_COUNTS if count <= len(self.diffusion)]
        num_images = num_images or tuning.USUAL_PICTURES
        check_range("num_images", num_images, 4, whole=True)
        for count in step_counts:
            check_range("step_counts", count, 1, min(tuning.REFERENCE_STEPS // 2, len(self.diffusion)), whole=True)
        noise = self._start(None, num_images, self._noise(torch.Generator().manual_seed(seed), num_images))
        names = self.class_names
        labels = [Row(index % len(names)) for index in range(num_images)] if names else None
        quiet = getattr(self, "_progress_bar_config", {}).get("disable", False)
        denoiser = self.denoiser(num_images, precision, labels)
        fits = tuning.tune(denoiser, self.diffusion, noise, step_counts, quiet)
        plans = {str(count): fit.plan.to_json() for count, fit in fits.items()}
        record = {"signature": self._fit_signature(denoiser), "plans": plans} if plans else None
        write_note(self.scheduler, "fast_sampler", record)
        return fits

    def _read_edit(
        self, image: Given | None, mask_image: Given | None, strength: float | None
    ) -> tuple[Tensor | None, Tensor | None, float]:
        if image is None:
            if mask_image is not None or strength is not None:
                raise InputError("mask_image and strength need an image to work on")
            return None, None, 1.0
        if strength is None:
            strength = DEFAULT_STRENGTH if mask_image is None else 1.0
        check_range("strength", strength, 0, 1)
        known = read_batch(image, self.picture_shape, self.encoding.ranges)
        return (known, None if mask_image is None else read_masks(mask_image, image, self.picture_shape[1:]), strength)

    def _sampler_name(self, asked: str | None, count: int, edits: bool, inpaints: bool) -> str | None:
        """None stands for the other scheduler that the user put on the pipeline."""
        if asked is None and type(self.scheduler) in (DDPMScheduler, diffusers.DDPMScheduler):
            asked = "ddpm" if count == len(self.scheduler) else "fast"
        if asked is None:
            if edits:
                raise InputError(f"{type(self.scheduler).__name__} cannot start from an image; also pass sampler=")
            return None
        check_choice("sampler", asked, SAMPLERS)
        # RePaint's jumps would spoil the history that `fast` relies on.
        return "quiet" if inpaints and asked == "fast" else asked

    def _run(
        self, denoiser: Denoiser, chain: Sampler, x: Tensor, callback: Callable[..., Any] | None, wanted: Sequence[str]
    ) -> Tensor:
        self._interrupt, self.num_timesteps = False, len(chain.timesteps)
        for step in self._steps(denoiser, chain, x):
            if callback is not None:
                offered = {"latents": step.x, "pred_original_sample": step.x0}
                changed = callback(self, step.index, torch.as_tensor(step.t), {name: offered[name] for name in wanted})
                step.x = (changed or {}).get("latents", step.x)
            x = step.x
            if self._interrupt:
                break
        if not x.isfinite().all():
            raise RunError('the samples are not finite: try precision="fp32", and check the weights')
        return x


def _batch_size(asked: int, **given: Any) -> int:
    sizes = {name: len(values) for name, values in given.items() if values is not None}
    size = max(asked, *sizes.values()) if asked == 1 else asked
    for name, count in sizes.items():
        if count != size and (count != 1 or name == "latents"):
            raise InputError(f"got {count} {name} for a batch_size of {size}")
    return size


def _output(
    x: Tensor, encoding: Encoding, kind: str | None, as_dict: bool, device: torch.device | None = None
) -> ImagePipelineOutput | tuple[Any]:
    images: Any = to_pil(x) if kind == "pil" else to_unit(x).float().to(device)
    if kind in ("np", "data"):
        images = images.cpu().permute(0, 2, 3, 1).numpy()
    if kind == "data":
        images = encoding.to_values(images)
    return ImagePipelineOutput(images=images) if as_dict else (images,)
