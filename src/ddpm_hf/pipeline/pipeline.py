"""`DDPMPipeline`: stock's call, and more by keyword."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from diffusers import ImagePipelineOutput
from PIL import Image
from torch import Tensor

from .. import samplers
from ..config.options import SAMPLERS
from ..errors import InputError, RunError, check_choice, check_range, flag
from ..images import Given, read_batch, to_unit
from ..images.arguments import read_masks
from ..models.classes import as_list, every_class
from ..models.execution import Network, device_of
from ..models.info import KEY
from ..samplers import Denoiser, Noise, Sampler, tuning
from ..samplers.fast import Plan, default_plan, fast
from ..scheduler import DDPMScheduler
from . import figures
from .base import BasePipeline, Generators, count_pictures
from .own_size import at_own_size, needs_resizing

OUTPUT_TYPES = ("pil", "np", "pt", "data")


class DDPMPipeline(BasePipeline):
    """A drop-in for diffusers' `DDPMPipeline`. What it saves opens in stock diffusers.

    Args:
        unet: The network.
        scheduler: Any diffusers scheduler. Stock's `DDPMScheduler` is replaced by ours, with the same settings.
        vqvae: The autoencoder of a latent model, under the name that stock's `LDMPipeline` has for it.

    Attributes:
        guide: An earlier state of the network, for autoguidance, or None. It is saved and loaded with the model.
        clusters: The groups of training pictures that the model has learnt, or None; likewise. A sample's starting
            noise chooses one.
    """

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
        autoguidance_scale: float | None = None,
        image: Given | None = None,
        strength: float | None = None,
        mask_image: Given | None = None,
        resamples: int = 4,
        condition_image: Given | None = None,
        own_size: bool = True,
    ) -> ImagePipelineOutput | tuple[Any]:
        """Sample pictures.

        Args:
            batch_size: How many. Left at 1, it follows whichever other argument holds several.
            generator: The source of noise, or one for each picture.
            num_inference_steps: Default: all T, or a distilled student's own, or 2 for an upscaler.
            output_type: `pil`; `np`, (B, H, W, C) in [0, 1]; `pt`, (B, C, H, W) in [0, 1]; or `data`, as `np` but in
                the training data's own type and range. A latent model also has `latent`, (B, *sample_shape).
            return_dict: If false, a tuple is returned.
            sampler: `fast`, `ddim` or `ddpm`. Default: `ddpm` at all T steps and `fast` at fewer, or any other
                scheduler that is on the pipeline.
            precision: `auto`, `fp32`, `bf16` or `fp16`, for the network.
            latents: The starting noise, (B, *sample_shape).
            callback_on_step_end: `f(pipe, index, t, tensors)`, which may return `{"latents": new}`.
            callback_on_step_end_tensor_inputs: Its tensors: `latents`, `pred_original_sample` or both.
            class_labels: Names or positions; one for all pictures, or one for each.
            guidance_scale: Classifier-free guidance; 1 is none.
            autoguidance_scale: Guidance by the model's `guide`; 1 is none. Default: the guide's own scale with the
                `fast` sampler, and otherwise 1.
            image: Pictures to start from: files, PIL images, or arrays as `output_type` describes them.
            strength: 0 keeps `image` and 1 ignores it. Default: 0.5, or 1 with a mask.
            mask_image: White where `image` is to be repainted.
            resamples: How often inpainting walks each stretch of the chain.
            condition_image: For a paired model: one picture for all, or one for each, in the forms of `image`.
            own_size: Give each result the size of its `image` or condition, or for an upscaler a multiple of that.
                If false, inputs are resized and cropped to the model's size.

        Returns:
            An `ImagePipelineOutput`, whose `images` has the pictures.
        """
        output_type = "np" if output_type in (None, "numpy") else output_type
        check_choice("output_type", output_type, OUTPUT_TYPES + ("latent",) * self.is_latent)
        check_range("batch_size", batch_size, 1, whole=True)
        check_range("resamples", resamples, 1, whole=True)
        for wanted in callback_on_step_end_tensor_inputs:
            check_choice("callback_on_step_end_tensor_inputs", wanted, self._callback_tensor_inputs)
        steps = self.step_count(num_inference_steps)
        strength = _strength(strength, image, mask_image)
        name = self._sampler_name(sampler, steps, has_image=image is not None)

        # Inputs of other sizes are cut or resized, and come back through this call in the model's size.
        if own_size and output_type != "latent" and needs_resizing(self, image, condition_image):
            options: dict[str, Any] = {"sampler": sampler, "precision": precision, "guidance_scale": guidance_scale}
            options |= {"autoguidance_scale": autoguidance_scale, "resamples": resamples, "own_size": False}
            options |= {"callback_on_step_end": callback_on_step_end, "strength": None if image is None else strength}
            options |= {"callback_on_step_end_tensor_inputs": callback_on_step_end_tensor_inputs}
            call = partial(self, num_inference_steps=steps, output_type="pt", **options)
            inputs = {"image": image, "mask_image": mask_image, "condition_image": condition_image}
            results = at_own_size(self, call, inputs, batch_size, generator, class_labels, latents, output_type)
            return self._output_each(results, output_type, return_dict)

        # The original stays in float64 on the host, so that kept pixels return exactly.
        original = None if image is None else read_batch(image, self.picture_shape, self.encoding.ranges)
        mask = None if mask_image is None else read_masks(mask_image, image, self.picture_shape[1:])
        conditions = self.read_conditions(condition_image)
        given = {"class_labels": as_list(class_labels), "condition_image": conditions, "latents": latents}
        count = count_pictures(batch_size, image=original, mask_image=mask, **given)
        pairing = self.pairing
        shape: tuple[int, ...] = count, *self.sample_shape
        if pairing and conditions is not None:
            shape = *shape[:2], *(side * pairing.factor for side in conditions.shape[2:])
        if latents is not None and latents.shape != shape:
            raise InputError(f"latents have shape {tuple(latents.shape)}, but the model needs {shape}")
        if autoguidance_scale is None:
            autoguidance_scale = default_scale(self, name)
        noise = self.noise_source(generator, count)
        x = noise(torch.empty(shape, device="meta")) if latents is None else latents
        x = x.to(self.execution_device, torch.float32)
        # An edit would be led to a cluster that is not its picture's. Unguided samplers give stock's pictures.
        is_new = strength == 1 and mask is None
        has_cluster = is_new and (name == "fast" or autoguidance_scale != 1 or self.student_steps)
        denoiser = self.denoiser(
            count, precision, class_labels, guidance_scale, conditions, autoguidance_scale, x if has_cluster else None
        )
        if original is not None and strength == 0:
            x = original.expand(count, -1, -1, -1)
            return self._output(self.encode(x) if output_type == "latent" else x, output_type, return_dict)

        if name is None:
            chain = samplers.foreign(self.scheduler, steps, generator)
        else:
            chain = self._sampler(name, steps, strength, noise, denoiser, inpaints=mask is not None)
        if original is not None:
            clean = self.encode(original)
            clean = pairing.to_sample(clean, denoiser.conditioning.image) if pairing else clean
            if strength < 1:
                x = self.diffusion.q_sample(clean, chain.timesteps[0], x)
            if mask is not None:
                touched = F.adaptive_max_pool2d(mask.float(), x.shape[2:]).bool()  # a latent covers many pixels
                chain = samplers.repaint(self.diffusion, chain, clean, touched.to(x.device), resamples, noise)
        x = self._run(denoiser, chain, x, callback_on_step_end, callback_on_step_end_tensor_inputs)
        if output_type != "latent":
            x = pairing.to_pictures(x, denoiser.conditioning.image) if pairing else self.decode(x)
            if original is not None and mask is not None:
                x = torch.where(mask, x.cpu(), original)
        self.maybe_free_model_hooks()
        return self._output(x, output_type, return_dict)

    @torch.no_grad()
    def tune(
        self,
        step_counts: Sequence[int] | None = None,
        num_images: int | None = None,
        seed: int = 0,
        precision: str = "auto",
        condition_image: Given | None = None,
    ) -> dict[int, tuning.Fit]:
        """Fit `sampler="fast"` to this model. `save_pretrained` keeps the fits.

        Args:
            step_counts: The step counts to fit for (default: 4, 5, 6, 8, 10, 12, 15 and 20).
            num_images: Trajectories, half to fit to and half to judge by (default: 64).
            seed: Fixes their noise.
            precision: As in a call of the pipeline.
            condition_image: For a paired model: conditions like those that it will get, which are taken in turn.

        Returns:
            The fits that beat the default, by step count, each with its `error` and `error_before` in grey levels.
        """
        self.check_is_diffusion("be tuned")
        if self.default_steps:
            raise InputError("an upscaler takes a few plain steps, so there is nothing to tune")
        total = self.num_train_timesteps
        step_counts = step_counts or [count for count in tuning.DEFAULT_STEP_COUNTS if count <= total]
        num_images = num_images or tuning.DEFAULT_PICTURES
        check_range("num_images", num_images, 4, whole=True)
        for count in step_counts:
            check_range("step_counts", count, 1, min(tuning.REFERENCE_STEPS // 2, total), whole=True)
        x = self.starting_noise(num_images, self.noise_source(torch.Generator().manual_seed(seed), num_images))
        labels = in_turn(every_class(self.unet), range(num_images))
        conditions = in_turn(self.read_conditions(condition_image), range(num_images))
        denoiser = self.denoiser(num_images, precision, labels, 1.0, conditions, default_scale(self), x)
        fits = tuning.tune(denoiser, self.diffusion, x, step_counts, self.progress_options.get("disable", False))
        plans = {str(count): fit.plan.to_json() for count, fit in fits.items()}
        notes = {"fast_sampler": {"signature": self._fit_signature(denoiser), "plans": plans}} if plans else {}
        self.scheduler.register_to_config(**{KEY: notes})
        return fits

    forward_process = figures.forward_process
    progressive = figures.progressive
    shared_latents = figures.shared_latents
    interpolate = figures.interpolate
    bits_per_dim = figures.bits_per_dim
    plot_rate_distortion = figures.plot_rate_distortion
    plot_loss = staticmethod(figures.plot_loss)

    def _output_each(self, results: list[Tensor], kind: str | None, as_dict: bool) -> ImagePipelineOutput | tuple[Any]:
        """Return results that may differ in size: as one array if they do not, and otherwise as a list."""
        images: Any = []
        for x in results:
            if x.dtype == torch.uint8:
                images.append(Image.fromarray(x.permute(1, 2, 0).squeeze(2).numpy()))
            else:
                images.append(self._output(x[None].double() * 2 - 1, kind, False)[0][0])
        if kind != "pil" and len({x.shape for x in results}) == 1:
            images = torch.stack(images) if kind == "pt" else np.stack(images)
        return ImagePipelineOutput(images=images) if as_dict else (images,)

    def _sampler_name(self, asked: str | None, steps: int, has_image: bool) -> str | None:
        """Choose the sampler. None stands for the scheduler as it is: a student's, or another that the user set."""
        if asked is not None:
            check_choice("sampler", asked, SAMPLERS)
        if has_image or asked == "ddpm":
            self.check_is_diffusion("start from an image" if has_image else "run the paper's chain")
        if self.student_steps:
            return None
        if asked is not None:
            return asked
        if type(self.scheduler) in (DDPMScheduler, diffusers.DDPMScheduler):
            return "ddpm" if steps == len(self.scheduler) else "fast"
        if has_image:
            raise InputError(f"{type(self.scheduler).__name__} cannot start from an image; also pass sampler=")
        return None

    def _sampler(
        self, name: str, steps: int, strength: float, noise: Noise, denoiser: Denoiser, inpaints: bool
    ) -> Sampler:
        """Build the sampler for a chain of `steps`, or for its last part if `strength` is below 1."""
        diffusion = self.diffusion
        start = math.ceil(strength * len(diffusion)) - 1
        timesteps = self.timesteps_from(start, math.ceil(strength * steps))
        if name == "ddpm":
            return samplers.ancestral(diffusion, timesteps, noise)
        if name == "ddim" or (self.default_steps and not inpaints):  # an upscaler's few steps stop short of any noise
            return samplers.ddim(diffusion, timesteps)
        if inpaints:  # RePaint's jumps would spoil a solver's history, and β is far too noisy over long strides
            return samplers.ancestral(diffusion.with_small_variance(), timesteps, noise)
        fitted = self._fitted_plan(denoiser, len(timesteps)) if start == len(diffusion) - 1 else None
        return fast(diffusion, fitted or default_plan(diffusion, len(timesteps), start))

    def _fitted_plan(self, denoiser: Denoiser, steps: int) -> Plan | None:
        """Return the plan that `tune` stored for this very denoiser and number of steps, if any."""
        record = self.ddpm_scheduler.config.get(KEY, {}).get("fast_sampler")
        is_offloaded = device_of(self.unet).type == "meta"  # so the weights cannot be hashed
        if not record or str(steps) not in record["plans"] or denoiser.guidance_scale != 1 or is_offloaded:
            return None
        if record["signature"] != self._fit_signature(denoiser):
            return None
        return Plan.from_json(record["plans"][str(steps)])

    def _fit_signature(self, denoiser: Denoiser) -> str:
        return tuning.signature(cast(Network, denoiser.network).fingerprint, self.diffusion, self.sample_shape)

    def _run(
        self, denoiser: Denoiser, chain: Sampler, x: Tensor, callback: Callable[..., Any] | None, wanted: Sequence[str]
    ) -> Tensor:
        self._interrupt = False
        self.num_timesteps = len(chain.timesteps)
        for step in self.take_steps(denoiser, chain, x):
            if callback is not None:
                offered = {"latents": step.x, "pred_original_sample": step.x0}
                changed = callback(self, step.index, torch.as_tensor(step.t), {name: offered[name] for name in wanted})
                step.x = (changed or {}).get("latents", step.x)
            x = step.x
            if self._interrupt:
                break
        if not x.isfinite().all():
            raise RunError(f"the samples are not finite: try {flag('precision', 'fp32')}, and check the weights")
        return x

    def _output(self, x: Tensor, kind: str | None, as_dict: bool) -> ImagePipelineOutput | tuple[Any]:
        images: Any
        if kind == "latent":
            images = x
        elif kind == "pil":
            images = self.to_pil(x)
        elif kind == "pt":
            images = to_unit(x).float().to(self.execution_device)
        else:
            images = to_unit(x).float().cpu().permute(0, 2, 3, 1).numpy()
        if kind == "data":
            images = self.encoding.to_values(images)
        return ImagePipelineOutput(images=images) if as_dict else (images,)


def default_scale(pipe: DDPMPipeline, sampler: str | None = "fast") -> float:
    """Return the default scale of autoguidance. Only `fast` is guided, so that the others give stock's pictures."""
    return pipe.guide.scale if pipe.guide and sampler == "fast" else 1.0


def in_turn(items: Any, numbers: Iterable[int]) -> Any:
    """Give picture i item i of a list or tensor, starting over at its end. Returns None if there are no items."""
    if items is None or len(items) == 0:
        return None
    chosen = [items[number % len(items)] for number in numbers]
    return torch.stack(chosen) if isinstance(items, Tensor) else chosen


def _strength(asked: float | None, image: Given | None, mask: Given | None) -> float:
    """Return the share of the chain to walk."""
    if image is None and (mask is not None or asked is not None):
        raise InputError("mask_image and strength need an image to work on")
    if asked is None:
        return 0.5 if image is not None and mask is None else 1.0
    check_range("strength", asked, 0, 1)
    return asked
