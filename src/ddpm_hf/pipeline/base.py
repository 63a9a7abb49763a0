"""A pipeline's parts: how they load and save, and how they become a denoiser and a sampler."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import diffusers
import torch
from diffusers import SchedulerMixin, UNet2DModel
from diffusers.utils.torch_utils import randn_tensor
from safetensors import SafetensorError
from torch import Tensor

from .. import samplers
from ..classes import label_rows, no_class
from ..diffusion import Diffusion
from ..diffusion.schedules import spaced_timesteps
from ..errors import InputError, check_range
from ..execution import Network, NetworkCache, compute_dtype
from ..images import Encoding
from ..notes import drop_local_names, read_note
from ..samplers import Denoiser, Sampler, Step, tuning
from ..samplers.chains import Noise
from ..samplers.fast import default_plan, fast
from ..scheduler import DDPMScheduler
from ..storage import follow_umask
from ..unet import picture_shape

Generators = torch.Generator | list[torch.Generator] | None


class PipelineBase(diffusers.DDPMPipeline):
    unet: UNet2DModel
    scheduler: Any

    def __init__(self, unet: UNet2DModel, scheduler: SchedulerMixin) -> None:
        if type(scheduler) is diffusers.DDPMScheduler:
            scheduler = DDPMScheduler.from_scheduler(scheduler)
        super().__init__(unet, scheduler)
        self._networks = NetworkCache()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        """As diffusers' own, except that pickled weights load only with `use_safetensors=False`."""
        try:
            return super().from_pretrained(
                os.path.expanduser(pretrained_model_name_or_path), **{"use_safetensors": True} | kwargs
            )
        except OSError as error:
            if "safetensors" not in str(error) or "use_safetensors" in kwargs:
                raise
            raise OSError(
                f"{pretrained_model_name_or_path} has no readable safetensors weights. If it has a pickled .bin "
                "that you trust, convert it with from_pretrained(..., use_safetensors=False).save_pretrained(...)"
            ) from error

    def save_pretrained(self, save_directory: Any, safe_serialization: bool = True, *args: Any, **kwargs: Any) -> None:
        if not safe_serialization:
            raise InputError("safe_serialization=False would write a pickle; weights are saved as safetensors")
        for part in (self.unet, self.scheduler):
            if part.config.get("_name_or_path"):  # may be a path on this machine
                part.register_to_config(_name_or_path="")
        drop_local_names(self.unet)
        folder = Path(save_directory).expanduser()
        before = {path: path.stat().st_mtime_ns for path in folder.glob("unet/*.safetensors")}
        try:
            super().save_pretrained(str(folder), True, *args, **kwargs)
        except SafetensorError as error:  # as for a full disk
            raise OSError(f"cannot write the weights: {error}") from error
        for path in folder.glob("unet/*.safetensors"):
            if before.get(path) != path.stat().st_mtime_ns:
                follow_umask(path)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        self._networks = NetworkCache()  # or its graphs would hold on to the old device's memory
        return super().to(*args, **kwargs)

    def to_json_string(self) -> str:
        """Name stock's classes, so that the saved model opens without this package."""
        index = json.loads(super().to_json_string())
        index.pop("_name_or_path", None)
        index["_class_name"] = "DDPMPipeline"
        if isinstance(self.scheduler, DDPMScheduler):
            index["scheduler"] = ["diffusers", "DDPMScheduler"]
        return json.dumps(index, indent=2, sort_keys=True) + "\n"

    @property
    def ddpm_scheduler(self) -> DDPMScheduler:
        """Ours, with the settings of whichever scheduler is on the pipeline."""
        is_ours = isinstance(self.scheduler, DDPMScheduler)
        return self.scheduler if is_ours else DDPMScheduler.from_scheduler(self.scheduler)

    @property
    def diffusion(self) -> Diffusion:
        return self.ddpm_scheduler.diffusion

    @property
    def picture_shape(self) -> tuple[int, int, int]:
        return picture_shape(self.unet)

    @property
    def encoding(self) -> Encoding:
        """How the model's training read its pictures."""
        return Encoding.of(self.unet)

    def _fit_signature(self, denoiser: Denoiser) -> str:
        return tuning.signature(cast(Network, denoiser.network).fingerprint, self.diffusion, self.picture_shape)

    def denoiser(
        self, count: int, precision: str = "auto", class_labels: Any = None, guidance_scale: float = 1.0
    ) -> Denoiser:
        """The network for `count` pictures."""
        check_range("guidance_scale", guidance_scale, 0)
        if guidance_scale != 1 and (class_labels is None or no_class(self.unet) is None):
            raise InputError(
                "guidance_scale needs class_labels, and a model trained with --class_conditional and a "
                "--label_dropout above 0"
            )
        device = self._execution_device
        dtype = compute_dtype(precision, device)
        if precision == "auto" and device.type != "cpu" and self.unet.dtype == torch.float16:
            dtype = torch.float16
        network = self._networks.get(self.unet, dtype)
        labels = label_rows(self.unet, class_labels, count)
        return Denoiser(network, None if labels is None else labels.to(device), no_class(self.unet), guidance_scale)

    def _noise(self, generator: Generators, count: int) -> Noise:
        if isinstance(generator, list) and len(generator) != count:
            raise InputError(f"got a list of {len(generator)} generators for {count} pictures")
        device = self._execution_device
        return lambda like: randn_tensor(tuple(like.shape), generator, device, torch.float32)

    def _start(self, latents: Tensor | None, count: int, noise: Noise) -> Tensor:
        """x_T."""
        shape = (count, *self.picture_shape)
        if latents is None:
            return noise(torch.empty(shape, device="meta"))
        if latents.shape != shape:
            raise InputError(f"latents have shape {tuple(latents.shape)}, but the model needs {shape}")
        return latents.to(self._execution_device, torch.float32)

    def _fast_sampler(self, denoiser: Denoiser, count: int, start: int, like: Tensor) -> Sampler:
        """With the stored fit, if it was made for this very job. Offloaded weights cannot be hashed to check."""
        diffusion, plan = self.diffusion, None
        if start == len(diffusion) - 1 and denoiser.guidance_scale == 1 and self.unet.device.type != "meta":
            record = read_note(self.ddpm_scheduler, "fast_sampler")
            plan = tuning.stored_plan(record, count, lambda: self._fit_signature(denoiser))
        return fast(diffusion, plan or default_plan(diffusion, count, start), like)

    def _chain(self, name: str, count: int, start: int, noise: Noise) -> Sampler:
        """`count` steps from timestep `start` to the clean picture.

        Beside `ddpm` and `ddim` there is `quiet`: the paper's chain with β̃ in place of β, which is far too
        noisy over long strides. It serves where a few steps must be random or have no memory.
        """
        scheduler = self.ddpm_scheduler
        diffusion, is_whole = scheduler.diffusion, start == len(scheduler) - 1
        timesteps = scheduler.grid(count) if is_whole else spaced_timesteps(start + 1, count, "linspace")
        if name == "ddim":
            return samplers.ddim(diffusion, timesteps)
        return samplers.ancestral(diffusion.with_small_variance() if name == "quiet" else diffusion, timesteps, noise)

    def _steps(self, denoiser: Denoiser, sampler: Sampler, x: Tensor) -> Iterator[Step]:
        with self.progress_bar(total=len(sampler.timesteps)) as progress:
            for step in samplers.run(denoiser, sampler, x):
                yield step
                progress.update()
        self.maybe_free_model_hooks()

    def _step_count(self, num_inference_steps: int | None) -> int:
        total = self.scheduler.config.num_train_timesteps
        count = total if num_inference_steps is None else num_inference_steps
        check_range("num_inference_steps", count, 1, total, whole=True)
        return count
