"""`DDPMPipeline`: stock's call, and more by keyword."""

import copy
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import AutoencoderKL, ImagePipelineOutput, SchedulerMixin, UNet2DModel
from torch import Tensor

from .. import samplers
from ..config.options import SAMPLERS
from ..diffusion import Diffusion
from ..errors import InputError, RunError, check_choice, check_range, flag
from ..images import Encoding, Given, read_batch, to_pil, to_unit
from ..models import autoencoder
from ..models.classes import Classes, as_list, class_names
from ..models.conditioning import Kind, for_sampling
from ..models.execution import Network, NetworkCache, device_of
from ..models.guide import Guide
from ..models.info import ModelInfo
from ..models.pairing import Pairing
from ..models.verdict import check_publishable
from ..runtime.devices import compute_dtype, map_tensors, send
from ..samplers import Denoiser, Sampler
from ..scheduler import DDPMScheduler
from ..unet import sample_shape
from . import chains, figures, guidance, saving, tuning
from .chains import Generators
from .editing import Edit

OUTPUT_TYPES = ("pil", "np", "pt", "data")
PUSH_OPTIONS = ("repo_id", "commit_message", "private", "token", "create_pr", "allow_copies")


class DDPMPipeline(diffusers.DDPMPipeline):
    """A drop-in for diffusers' `DDPMPipeline`. What it saves opens in stock diffusers.

    Args:
        unet: The network.
        scheduler: Any diffusers scheduler. Stock's `DDPMScheduler` is replaced by ours, with the same settings.
        vqvae: The autoencoder of a latent model, under the name that stock's `LDMPipeline` has for it.

    Attributes:
        guide: An earlier state of the network, for autoguidance, or None. It is saved and loaded with the model.
    """

    unet: UNet2DModel
    scheduler: Any
    vqvae: AutoencoderKL | None
    guide: Guide | None = None
    model_cpu_offload_seq = "unet->vqvae"
    _optional_components = ["vqvae"]
    _callback_tensor_inputs = ("latents", "pred_original_sample")

    def __init__(self, unet: UNet2DModel, scheduler: SchedulerMixin, vqvae: AutoencoderKL | None = None) -> None:
        if type(scheduler) is diffusers.DDPMScheduler:
            scheduler = DDPMScheduler.from_scheduler(scheduler)
        super().__init__(unet, scheduler)
        self.register_modules(vqvae=vqvae)
        self._networks = NetworkCache()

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
    ) -> ImagePipelineOutput | tuple[Any]:
        """Sample pictures.

        Args:
            batch_size: How many. Left at 1, it follows whichever other argument holds several.
            generator: The source of noise, or one for each picture.
            num_inference_steps: Default: all T, or a distilled student's own.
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

        Returns:
            An `ImagePipelineOutput`, whose `images` has the pictures.
        """
        output_type = "np" if output_type in (None, "numpy") else output_type
        check_choice("output_type", output_type, OUTPUT_TYPES + ("latent",) * self.is_latent)
        check_range("batch_size", batch_size, 1, whole=True)
        check_range("resamples", resamples, 1, whole=True)
        for wanted in callback_on_step_end_tensor_inputs:
            check_choice("callback_on_step_end_tensor_inputs", wanted, self._callback_tensor_inputs)
        steps = chains.step_count(self, num_inference_steps)
        edit = Edit.read(self, image, mask_image, strength)
        name = self._sampler_name(sampler, steps, edit)
        edited = {"image": edit.pictures, "mask_image": edit.mask} if edit else {}
        paired = self.read_conditions(condition_image)
        given = {"class_labels": as_list(class_labels), "condition_image": paired, "latents": latents}
        count = _batch_size(batch_size, **edited, **given)
        noise = chains.noise_source(self, generator, count)
        if autoguidance_scale is None:
            autoguidance_scale = guidance.usual_scale(self, name)
        denoiser = self.denoiser(count, precision, class_labels, guidance_scale, paired, autoguidance_scale)
        x = chains.starting_noise(self, count, noise, latents)
        if edit and edit.strength == 0:
            x = edit.pictures.expand(count, -1, -1, -1)
            return self._output(self.encode(x) if output_type == "latent" else x, output_type, return_dict)

        if name is None:
            chain = samplers.foreign(self.scheduler, steps, generator)
        else:
            share = edit.strength if edit else 1
            start = math.ceil(share * self.num_train_timesteps) - 1
            inpaints = mask_image is not None
            chain = chains.make_sampler(self, name, math.ceil(share * steps), start, noise, denoiser, inpaints)
        if edit:
            chain, x = edit.apply(self, chain, x, resamples, noise)
        x = self._run(denoiser, chain, x, callback_on_step_end, callback_on_step_end_tensor_inputs)
        if output_type != "latent":
            x = self.decode(x)
            x = edit.restore_kept(x) if edit else x
        self.maybe_free_model_hooks()
        return self._output(x, output_type, return_dict)

    tune = tuning.tune
    forward_process = figures.forward_process
    progressive = figures.progressive
    shared_latents = figures.shared_latents
    interpolate = figures.interpolate
    bits_per_dim = figures.bits_per_dim
    plot_rate_distortion = figures.plot_rate_distortion
    plot_loss = staticmethod(figures.plot_loss)

    def denoiser(
        self,
        count: int,
        precision: str = "auto",
        class_labels: Any = None,
        guidance_scale: float = 1.0,
        condition_image: Given | None = None,
        autoguidance_scale: float = 1.0,
    ) -> Denoiser:
        """The network as a function of x_t and t, for `count` pictures. The other arguments are those of a call."""
        if guidance_scale != 1:
            self.check_is_diffusion("be guided, beyond the guidance that distillation baked in")
        if not self.class_names and any(label is not None for label in as_list(class_labels)):
            raise InputError("class_labels were given, but this model has no classes")
        arguments = {"class_labels": class_labels, "condition_image": self.read_conditions(condition_image)}
        both = for_sampling(self.conditioning, arguments, count, self.picture_shape[1:], guidance_scale)
        conditioning, unguided = map_tensors(lambda field: send(field, self.execution_device), both)
        network = guidance.autoguided(self, self.network(precision), autoguidance_scale)
        return Denoiser(network, conditioning, unguided, guidance_scale)

    def read_conditions(self, given: Given | None) -> Tensor | None:
        """Read `condition_image` as (B, C, H, W) in [0, 1] on the host, at the size of the model's conditions."""
        pairing = self.pairing
        if pairing is None and given is not None:
            raise InputError(f"{flag('condition_image')} was given, but this model was not trained on paired pictures")
        if pairing is None:
            return None
        if given is None:
            raise InputError(f"this model was trained on paired pictures, and needs {flag('condition_image')}")
        ranges = pairing.ranges or self.encoding.ranges
        return (read_batch(given, pairing.shape(self.picture_shape[1:]), ranges, "condition_image") + 1) / 2

    def network(self, precision: str = "auto") -> Network:
        """The UNet on the fastest path at hand, as `network(x_t, t, conditioning)`."""
        device = self.execution_device
        dtype = compute_dtype(precision, device)
        if precision == "auto" and device.type != "cpu" and self.unet.dtype == torch.float16:
            dtype = torch.float16
        return self._networks.get(self.unet, dtype)

    def check_is_diffusion(self, action: str) -> None:
        """Refuse `action` by name if this is a distilled student."""
        if self.student_steps:
            raise InputError(f"a distilled student cannot {action}; use its teacher for that")

    def encode(self, pictures: Tensor) -> Tensor:
        """(B, *picture_shape) in [-1, 1] to what is diffused, (B, *sample_shape), on the execution device."""
        x = pictures.float().to(self.execution_device)
        return x if self.vqvae is None else autoencoder.encode(self.vqvae, x) * self.vqvae.config.scaling_factor

    def decode(self, samples: Tensor) -> Tensor:
        """The reverse of `encode`."""
        if self.vqvae is None:
            return samples
        return autoencoder.decode(self.vqvae, samples.to(self.execution_device) / self.vqvae.config.scaling_factor)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        """As diffusers' own, except that pickled weights load only with `use_safetensors=False`."""
        location = os.path.expanduser(pretrained_model_name_or_path)
        try:
            pipe = super().from_pretrained(location, **{"use_safetensors": True} | kwargs)
        except OSError as error:
            if "safetensors" not in str(error) or "use_safetensors" in kwargs:
                raise
            raise OSError(
                f"{pretrained_model_name_or_path} has no readable safetensors weights. If it has a pickled .bin "
                "that you trust, convert it with from_pretrained(..., use_safetensors=False).save_pretrained(...)"
            ) from error
        pipe.guide = guidance.load_guide(pipe, location, kwargs)
        return pipe

    def save_pretrained(
        self,
        save_directory: Any,
        safe_serialization: bool = True,
        variant: str | None = None,
        max_shard_size: int | str | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """As diffusers' own, except that it never writes a pickle or a local name, and pushes by `push_to_hub`."""
        if not safe_serialization:
            raise InputError("safe_serialization=False would write a pickle; weights are saved as safetensors")
        saving.forget_local_names(self.components)
        folder = Path(save_directory).expanduser()
        # Stock uploads the whole folder, and a run's has previews and checkpoints that no check has passed.
        is_guarded = push_to_hub and bool(self.info.history.sources)
        with saving.writing_weights(folder):
            guidance.save_guide(self, folder)
            super().save_pretrained(
                str(folder), True, variant, max_shard_size, push_to_hub and not is_guarded, **kwargs
            )
        if is_guarded:
            options = {name: value for name, value in kwargs.items() if name in PUSH_OPTIONS}
            self.push_to_hub(options.pop("repo_id", folder.name), variant=variant, **options)

    def push_to_hub(self, repo_id: str, *args: Any, allow_copies: bool = False, **kwargs: Any) -> str:
        """As diffusers' own, but a model from our trainer needs a passed check for copies, or `allow_copies`."""
        if not allow_copies:
            check_publishable(self.unet, self.guide)
        return super().push_to_hub(repo_id, *args, **kwargs)

    def with_parts(self, **parts: Any) -> "DDPMPipeline":
        """Another pipeline of the same model and guide, which shares all but these `parts`."""
        other = DDPMPipeline(**self.components | parts)
        other.guide = self.guide
        return other

    def to_json_string(self) -> str:
        """The text of `model_index.json`."""
        return saving.with_stock_names(super().to_json_string())

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """As diffusers' own."""
        self._networks = NetworkCache()  # or its graphs would hold on to the old device's memory
        self.guide = copy.copy(self.guide)  # likewise
        return super().to(*args, **kwargs)

    @property
    def components(self) -> dict[str, Any]:
        """As diffusers' own, without the autoencoder that a model of pixels lacks."""
        return {name: part for name, part in super().components.items() if part is not None}

    @property
    def info(self) -> ModelInfo:
        """What kind of model it is, and how it was trained."""
        return ModelInfo.of(self.unet)

    @property
    def conditioning(self) -> list[Kind]:
        """The kinds of conditioning that its network takes."""
        return list(filter(None, [Classes(self.unet) if self.class_names else None, self.pairing]))

    @property
    def is_latent(self) -> bool:
        """Whether it diffuses in an autoencoder's latent space."""
        return self.vqvae is not None

    @property
    def has_bound(self) -> bool:
        """Whether `bits_per_dim` means anything for it."""
        return not (self.is_latent or self.student_steps or self.pairing)

    @property
    def student_steps(self) -> int | None:
        """The steps of a distilled student; None for any other model."""
        return student.steps if (student := self.info.student) else None

    @property
    def pairing(self) -> Pairing | None:
        """What kind of `condition_image` a paired model takes; None for any other."""
        return self.info.pairing

    @property
    def num_train_timesteps(self) -> int:
        """T."""
        return self.scheduler.config.num_train_timesteps

    @property
    def ddpm_scheduler(self) -> DDPMScheduler:
        """Our scheduler, with the settings of whichever one is on the pipeline."""
        self.check_is_diffusion("serve as a diffusion model")
        is_ours = isinstance(self.scheduler, DDPMScheduler)
        return self.scheduler if is_ours else DDPMScheduler.from_scheduler(self.scheduler)

    @property
    def diffusion(self) -> Diffusion:
        """The formulas of this model's process."""
        return self.ddpm_scheduler.diffusion

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        """(C, H, W) of what is diffused."""
        return sample_shape(self.unet)

    @property
    def picture_shape(self) -> tuple[int, int, int]:
        """(C, H, W) of the pictures that go in and come out."""
        channels, height, width = self.sample_shape
        if self.vqvae is None:
            return channels, height, width
        factor = autoencoder.reduction(self.vqvae)
        return self.vqvae.config.out_channels, height * factor, width * factor

    @property
    def class_names(self) -> list[str]:
        """In the order of their positions; empty for a model without classes."""
        return class_names(self.unet)

    @property
    def encoding(self) -> Encoding:
        """How the model's training read its pictures."""
        return self.info.encoding

    @property
    def execution_device(self) -> torch.device:
        """Where the network computes, even if its weights are offloaded."""
        is_hooked = {"_hf_hook", "_diffusers_hook"} & vars(self.unet).keys()
        return self._execution_device if is_hooked else device_of(self.unet)

    @property
    def progress_options(self) -> dict[str, Any]:
        """What `set_progress_bar_config` was given."""
        return getattr(self, "_progress_bar_config", {})

    def _sampler_name(self, asked: str | None, steps: int, edit: Edit | None) -> str | None:
        """None stands for the pipeline's scheduler as it is: a student's, or another that the user put there."""
        if asked is not None:
            check_choice("sampler", asked, SAMPLERS)
        if edit or asked == "ddpm":
            self.check_is_diffusion("start from an image" if edit else "run the paper's chain")
        if self.student_steps:
            return None
        if asked is not None:
            return asked
        if type(self.scheduler) in (DDPMScheduler, diffusers.DDPMScheduler):
            return "ddpm" if steps == len(self.scheduler) else "fast"
        if edit:
            raise InputError(f"{type(self.scheduler).__name__} cannot start from an image; also pass sampler=")
        return None

    def _run(
        self, denoiser: Denoiser, chain: Sampler, x: Tensor, callback: Callable[..., Any] | None, wanted: Sequence[str]
    ) -> Tensor:
        self._interrupt = False
        self.num_timesteps = len(chain.timesteps)
        for step in chains.take_steps(self, denoiser, chain, x):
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
            images = to_pil(x)
        elif kind == "pt":
            images = to_unit(x).float().to(self.execution_device)
        else:
            images = to_unit(x).float().cpu().permute(0, 2, 3, 1).numpy()
        if kind == "data":
            images = self.encoding.to_values(images)
        return ImagePipelineOutput(images=images) if as_dict else (images,)


def _batch_size(asked: int, **given: Any) -> int:
    sizes = {name: len(values) for name, values in given.items() if values is not None}
    size = max(asked, *sizes.values()) if asked == 1 else asked
    for name, count in sizes.items():
        if count != size and (count != 1 or name == "latents"):
            raise InputError(f"got {count} {name} for a batch_size of {size}")
    return size
