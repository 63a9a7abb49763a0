"""The model inside a pipeline: its parts, what kind it is, and how it is saved. `DDPMPipeline` adds the sampling."""

import copy
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import diffusers
import torch
from diffusers import AutoencoderKL, SchedulerMixin, UNet2DModel
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from ..diffusion import Diffusion
from ..diffusion.schedules import spaced_timesteps
from ..errors import InputError, check_range, first_line, flag
from ..images import Encoding, Given, read_batch, to_pil
from ..images.reading import View
from ..models import autoencoder
from ..models.classes import Classes, as_list, class_names
from ..models.clusters import Clustered, Clusters
from ..models.conditioning import Kind, for_sampling
from ..models.execution import Network, NetworkCache, device_of, lay_out
from ..models.guide import Autoguided, Guide
from ..models.info import GuideInfo, ModelInfo, update_info
from ..models.pairing import UPSCALING_STEPS, Pairing
from ..models.verdict import check_publishable, record_verdict
from ..runs.names import CLUSTERS, GUIDE
from ..runtime.devices import compute_dtype, map_tensors, send
from ..runtime.progress import progress_bar
from ..runtime.storage import follow_umask
from ..samplers import Denoiser, Noise, Sampler, Step, run
from ..scheduler import DDPMScheduler, check_is_ddpm
from ..unet import sample_shape

logger = logging.getLogger(__name__)

Generators = torch.Generator | list[torch.Generator] | None
DOWNLOAD_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
PUSH_OPTIONS = ("repo_id", "commit_message", "private", "token", "create_pr", "allow_copies")
WEIGHTS_FILES = "*/diffusion_pytorch_model*.safetensors"


class BasePipeline(diffusers.DDPMPipeline):
    """A network with its scheduler, and any autoencoder, guide and clusters. See `DDPMPipeline`."""

    unet: UNet2DModel
    scheduler: Any
    vqvae: AutoencoderKL | None
    guide: Guide | None = None
    clusters: Clusters | None = None
    model_cpu_offload_seq = "unet->vqvae"
    _optional_components = ["vqvae"]

    def __init__(self, unet: UNet2DModel, scheduler: SchedulerMixin, vqvae: AutoencoderKL | None = None) -> None:
        if type(scheduler) is diffusers.DDPMScheduler:
            scheduler = DDPMScheduler.from_scheduler(scheduler)
        super().__init__(unet, scheduler)
        self.register_modules(vqvae=vqvae)
        self._networks = NetworkCache()

    @property
    def components(self) -> dict[str, Any]:
        """The parts by name, without the autoencoder that a model of pixels lacks."""
        return {name: part for name, part in super().components.items() if part is not None}

    @property
    def info(self) -> ModelInfo:
        """What kind of model it is, and how it was trained."""
        return ModelInfo.of(self.unet)

    @property
    def conditioning(self) -> list[Kind]:
        """The kinds of conditioning that its network takes."""
        return list(filter(None, [Classes(self.unet) if self.class_names else None, self.pairing, self.clusters]))

    @property
    def is_latent(self) -> bool:
        """Whether it diffuses in an autoencoder's latent space."""
        return self.vqvae is not None

    @property
    def student_steps(self) -> int | None:
        """The steps of a distilled student; None for any other model."""
        return student.steps if (student := self.info.student) else None

    @property
    def pairing(self) -> Pairing | None:
        """What kind of `condition_image` a paired model takes; None for any other."""
        return self.info.pairing

    @property
    def is_upscaler(self) -> bool:
        return self.pairing is not None and self.pairing.upscales

    @property
    def default_steps(self) -> int | None:
        """The few steps that an upscaler takes unless it is told otherwise; None for a student or any other model."""
        return UPSCALING_STEPS if self.is_upscaler and not self.student_steps else None

    @property
    def class_names(self) -> list[str]:
        """The classes' names, in the order of their positions; empty for a model without classes."""
        return class_names(self.unet)

    @property
    def encoding(self) -> Encoding:
        """How the model's training read its pictures."""
        return self.info.encoding

    @property
    def why_no_bound(self) -> str | None:
        """Why the model has no bits per dimension; None if it has."""
        if self.pairing:
            return "a paired model has no bpd; its scores are psnr and ssim"
        if self.student_steps:
            return "a distilled student cannot give a likelihood; use its teacher for that"
        if self.encoding.has_bands:
            return "a model of bands has no bpd: its bound is for pixels of 8 bits"
        if self.is_latent:
            return "a latent model has no bpd: its bound is on latents, and says nothing about pixels"
        return None

    @property
    def num_train_timesteps(self) -> int:
        """The length of the chain, T."""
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
    def execution_device(self) -> torch.device:
        """Where the network computes, even if its weights are offloaded."""
        is_hooked = {"_hf_hook", "_diffusers_hook"} & vars(self.unet).keys()
        return self._execution_device if is_hooked else device_of(self.unet)

    @property
    def progress_options(self) -> dict[str, Any]:
        """What `set_progress_bar_config` was given."""
        return getattr(self, "_progress_bar_config", {})

    def check_is_diffusion(self, action: str) -> None:
        """Refuse `action` by name if this is a distilled student."""
        if self.student_steps:
            raise InputError(f"a distilled student cannot {action}; use its teacher for that")

    def encode(self, pictures: Tensor) -> Tensor:
        """Turn (B, *picture_shape) in [-1, 1] into what is diffused, (B, *sample_shape), on the execution device."""
        x = pictures.float().to(self.execution_device)
        return x if self.vqvae is None else autoencoder.encode(self.vqvae, x) * self.vqvae.config.scaling_factor

    def decode(self, samples: Tensor) -> Tensor:
        """Turn what is diffused back into pictures in [-1, 1]."""
        if self.vqvae is None:
            return samples
        return autoencoder.decode(self.vqvae, samples.to(self.execution_device) / self.vqvae.config.scaling_factor)

    def to_pil(self, pictures: Tensor) -> list[Image.Image]:
        """Turn (B, *picture_shape) in [-1, 1] into PIL images. Bands of data show as tiles."""
        return to_pil(pictures, self.encoding.has_bands)

    def network(self, precision: str = "auto") -> Network:
        """Return the UNet on the fastest path at hand, as `network(x_t, t, conditioning)`."""
        device = self.execution_device
        dtype = compute_dtype(precision, device)
        if precision == "auto" and device.type != "cpu" and self.unet.dtype == torch.float16:
            dtype = torch.float16
        return self._networks.get(self.unet, dtype)

    def denoiser(
        self,
        count: int,
        precision: str = "auto",
        class_labels: Any = None,
        guidance_scale: float = 1.0,
        condition_image: Given | None = None,
        autoguidance_scale: float = 1.0,
        latents: Tensor | None = None,
    ) -> Denoiser:
        """Return the network as a function of x_t and t, for `count` pictures. The other arguments are a call's.

        `latents` is the x_T of new pictures, and chooses their clusters. Without it there are none, and no temperature.
        """
        if guidance_scale != 1:
            self.check_is_diffusion("be guided, beyond the guidance that distillation baked in")
        if not self.class_names and any(label is not None for label in as_list(class_labels)):
            raise InputError("class_labels were given, but this model has no classes")
        conditions = self.read_conditions(condition_image)
        arguments = {"class_labels": class_labels, "condition_image": conditions, "latents": latents}
        both = for_sampling(self.conditioning, arguments, count, self.picture_shape[1:], guidance_scale)
        conditioning, unguided = map_tensors(lambda field: send(field, self.execution_device), both)
        check_range("autoguidance_scale", autoguidance_scale, 0)
        network = self.network(precision)
        told = Clustered(network, self.clusters) if self.clusters else network
        if autoguidance_scale == 1:
            return Denoiser(told, conditioning, unguided, guidance_scale)
        if self.guide is None:
            raise InputError(f"{flag('autoguidance_scale')} needs a model with a guide, and this one has none")
        guide = self.guide.network(self.execution_device, network.dtype)
        guided = Autoguided(told, guide, autoguidance_scale, self.guide.fade)
        temperature = 1.0 if latents is None else self.guide.temperature
        return Denoiser(guided, conditioning, unguided, guidance_scale, temperature)

    def read_conditions(self, given: Given | None) -> Tensor | None:
        """Read `condition_image` as (B, C, H, W) in [0, 1] on the host, at the size of the model's conditions."""
        pairing = self.pairing
        if pairing is None and given is not None:
            raise InputError(f"{flag('condition_image')} was given, but this model was not trained on paired pictures")
        if pairing is None:
            return None
        if given is None:
            raise InputError(f"this model was trained on paired pictures, and needs {flag('condition_image')}")
        shape = pairing.shape(self.picture_shape[1:])
        if self.is_upscaler and isinstance(given, Tensor) and given.ndim == 4:  # tiles, of any size
            shape = shape[0], given.shape[2], given.shape[3]
        ranges = pairing.ranges or self.encoding.ranges
        return (read_batch(given, shape, ranges, "condition_image", View(map=pairing.map)) + 1) / 2

    def noise_source(self, generator: Generators, count: int) -> Noise:
        """Return a function that draws noise for `count` pictures, in the shape of its argument."""
        if isinstance(generator, list) and len(generator) != count:
            raise InputError(f"got a list of {len(generator)} generators for {count} pictures")
        device = self.execution_device
        return lambda like: randn_tensor(tuple(like.shape), generator, device, torch.float32)

    def starting_noise(self, count: int, noise: Noise) -> Tensor:
        """Draw x_T, (count, *sample_shape)."""
        return noise(torch.empty(count, *self.sample_shape, device="meta"))

    def step_count(self, asked: int | None) -> int:
        """Return how many steps to take. A student takes its own, since more would change nothing."""
        total, own = self.num_train_timesteps, self.student_steps
        if asked is not None:
            check_range("num_inference_steps", asked, own or 1, total, whole=True)
        return own or asked or min(total, self.default_steps or total)

    def timesteps_from(self, start: int, count: int) -> list[int]:
        """Return `count` evenly spaced timesteps from `start` down. The whole chain has the scheduler's spacing."""
        if start == self.num_train_timesteps - 1:
            return self.ddpm_scheduler.grid(count)
        return spaced_timesteps(start + 1, count, "linspace")

    def take_steps(self, denoiser: Denoiser, sampler: Sampler, x: Tensor) -> Iterator[Step]:
        """Run the sampling loop, with the pipeline's progress bar."""
        with progress_bar("Sampling", len(sampler.timesteps), **self.progress_options) as progress:
            for step in run(denoiser, sampler, x):
                yield step
                progress.update()
        self.maybe_free_model_hooks()

    def with_parts(self, **parts: Any) -> Self:
        """Return another pipeline of the same model, which shares all but these `parts`."""
        other = type(self)(**self.components | parts)
        other.guide = self.guide
        other.clusters = self.clusters
        return other

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Move or cast the parts, as diffusers does."""
        self._networks = NetworkCache()  # or its graphs would hold on to the old device's memory
        self.guide = copy.copy(self.guide)  # likewise
        return super().to(*args, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        """Load a model as diffusers does, except that pickled weights load only with `use_safetensors=False`."""
        location = os.path.expanduser(pretrained_model_name_or_path)
        index = cls.load_config(location, **{name: kwargs[name] for name in DOWNLOAD_OPTIONS if name in kwargs})
        parts = [name for name, kind in index.items() if isinstance(kind, list) and len(kind) == 2 and kind[1]]
        check_parts(str(index.get("_class_name")), parts)
        try:
            pipe = super().from_pretrained(location, **{"use_safetensors": True} | kwargs)
        except OSError as error:
            if "safetensors" not in str(error) or "use_safetensors" in kwargs:
                raise
            raise OSError(
                f"{pretrained_model_name_or_path} has no readable safetensors weights. If it has a pickled .bin "
                "that you trust, convert it with from_pretrained(..., use_safetensors=False).save_pretrained(...)"
            ) from error
        check_is_ddpm(pipe.scheduler)
        if "unet" not in kwargs:  # a network that is passed in comes alone
            if (info := pipe.info.guide) and (unet := _load_beside(UNet2DModel, location, GUIDE, kwargs)):
                pipe.guide = Guide(unet, info.steps, info.scale, info.fade, info.temperature)
            if pipe.info.clusters:
                pipe.clusters = _load_beside(Clusters, location, CLUSTERS, kwargs)
        verdict = pipe.info.history.copies
        if verdict and verdict.weights is None and not any(weight.is_meta for weight in pipe.unet.parameters()):
            record_verdict(pipe, verdict)  # one of release 0.2.0, which is for the weights as stored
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
        """Save as diffusers does, but never as a pickle or with a local path, and push by `push_to_hub`."""
        if not safe_serialization:
            raise InputError("safe_serialization=False would write a pickle; weights are saved as safetensors")
        for part in self.components.values():
            if part.config.get("_name_or_path"):
                part.register_to_config(_name_or_path="")
        guide, clusters = self.guide, self.clusters
        update_info(self.unet, guide=guide and GuideInfo(guide.steps, guide.scale, guide.fade, guide.temperature))
        update_info(self.unet, clusters=clusters and clusters.config.count)
        folder = Path(save_directory).expanduser()
        # Stock uploads the whole folder, and a run's has previews and checkpoints that no check has passed.
        stock_pushes = push_to_hub and not self.info.history.sources
        modified = {path: path.stat().st_mtime_ns for path in folder.glob(WEIGHTS_FILES)}
        try:
            if guide:
                guide.unet.save_pretrained(folder / GUIDE)
            if clusters:
                clusters.save_pretrained(folder / CLUSTERS)
            super().save_pretrained(str(folder), True, variant, max_shard_size, stock_pushes, **kwargs)
        except SafetensorError as error:  # a full disk, for which other files raise an OSError
            raise OSError(f"cannot write the weights: {error}") from error
        for path in folder.glob(WEIGHTS_FILES):
            if modified.get(path) != path.stat().st_mtime_ns:
                follow_umask(path)
        if push_to_hub and not stock_pushes:
            options = {name: value for name, value in kwargs.items() if name in PUSH_OPTIONS}
            self.push_to_hub(options.pop("repo_id", folder.name), variant=variant, **options)

    def push_to_hub(self, repo_id: str, *args: Any, allow_copies: bool = False, **kwargs: Any) -> str:
        """Upload the model as diffusers does. One of ours needs a passed check for copies, or `allow_copies`."""
        if not allow_copies:
            check_publishable(self)
        return super().push_to_hub(repo_id, *args, **kwargs)

    def to_json_string(self) -> str:
        """Return the text of `model_index.json`, which names only classes of diffusers."""
        index = json.loads(super().to_json_string())
        index.pop("_name_or_path", None)
        if index["vqvae"][0] is None:
            del index["vqvae"]
        index["_class_name"] = "LDMPipeline" if "vqvae" in index else "DDPMPipeline"
        if index["scheduler"][1] == "DDPMScheduler":
            index["scheduler"][0] = "diffusers"
        return json.dumps(index, indent=2, sort_keys=True) + "\n"


def check_parts(kind: str, parts: list[str]) -> None:
    """Refuse a pipeline of the class `kind` that has other parts than ours."""
    if unknown := [name for name in parts if name not in ("unet", "scheduler", "vqvae")]:
        raise InputError(f"its {kind} has a part that ddpm-hf would not run, {unknown[0]}; open it with that pipeline")


def count_pictures(batch_size: int, **given: Any) -> int:
    """Return the number of pictures of a call, and check that each argument has one value or that many."""
    sizes = {name: len(values) for name, values in given.items() if values is not None}
    size = max(batch_size, *sizes.values()) if batch_size == 1 else batch_size
    for name, count in sizes.items():
        if count != size and (count != 1 or name == "latents"):
            raise InputError(f"got {count} {name} for a batch_size of {size}")
    return size


def _load_beside(kind: Any, location: str, subfolder: str, options: dict[str, Any]) -> Any:
    """Load a part that is saved beside a model's index, or return None. `options` are those of `from_pretrained`."""
    download = {name: options[name] for name in DOWNLOAD_OPTIONS if name in options}
    try:
        part = kind.from_pretrained(location, subfolder=subfolder, use_safetensors=True, **download)
    except OSError as error:  # as when stock diffusers has saved or downloaded the model
        logger.warning("The model's %s cannot be loaded, so it samples without: %s", subfolder, first_line(error))
        return None
    part.register_to_config(_name_or_path="")
    return lay_out(part, torch.contiguous_format)
