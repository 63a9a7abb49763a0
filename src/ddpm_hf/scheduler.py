"""diffusers' scheduler interface over `Diffusion`. No formula lives here."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import torch
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_ddpm import DDPMSchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from .diffusion import Diffusion, Timestep
from .diffusion.process import widen
from .diffusion.schedules import SPACINGS, make_betas, spaced_timesteps, with_zero_terminal_snr
from .errors import InputError, check_choice, check_range

logger = logging.getLogger(__name__)

MAX_TERMINAL_SIGNAL = 0.05
# Those of diffusers' schedulers that sample a DDPM, by how their names begin.
_DDPM_SCHEDULERS = (
    *("DDPMScheduler", "DDPMParallel", "DDIM", "PNDM", "RePaint", "DPMSolver", "DEISMultistep", "UniPC", "SASolver"),
    *("EulerDiscrete", "EulerAncestral", "HeunDiscrete", "LMSDiscrete", "KDPM2"),
)


def check_is_ddpm(scheduler: Any) -> None:
    """Refuse a scheduler, or its config, unless it is known to stand for a DDPM's process."""
    config = getattr(scheduler, "config", scheduler)
    classes = [kind.__name__ for kind in type(scheduler).__mro__]
    names = [config.get("_class_name", "")] if config is scheduler else classes
    settings = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "timestep_type": "continuous"}
    foreign = "".join(f" with {key}={value}" for key, value in settings.items() if config.get(key) == value)
    if foreign or not any(name.startswith(_DDPM_SCHEDULERS) for name in names):
        raise InputError(
            f"the model's scheduler is a {names[0]}{foreign}, which is not known to be a DDPM's. Flow matching, "
            "EDM and score-SDE models need diffusers' own pipelines"
        )


class DDPMScheduler(diffusers.DDPMScheduler):
    """Stock's options and methods, with float64 tables, batched timesteps and checked arguments.

    `prediction_type` may also be `"mu"`, the posterior mean. The signature must stay stock's in full:
    diffusers reads it to build and save the config.
    """

    @register_to_config
    def __init__(
        self,
        num_train_timesteps: int = 1000,
        beta_start: float = 0.0001,
        beta_end: float = 0.02,
        beta_schedule: str = "linear",
        trained_betas: Any = None,
        variance_type: str = "fixed_small",
        clip_sample: bool = True,
        prediction_type: str = "epsilon",
        thresholding: bool = False,
        dynamic_thresholding_ratio: float = 0.995,
        clip_sample_range: float = 1.0,
        sample_max_value: float = 1.0,
        timestep_spacing: str = "leading",
        steps_offset: int = 0,
        rescale_betas_zero_snr: bool = False,
    ) -> None:
        check_choice("timestep_spacing", timestep_spacing, SPACINGS)
        check_range("steps_offset", steps_offset, 0, whole=True)
        check_range("dynamic_thresholding_ratio", dynamic_thresholding_ratio, 0, 1)
        check_range("clip_sample_range", clip_sample_range, 1e-6)
        check_range("sample_max_value", sample_max_value, 1)
        if trained_betas is None:
            betas = make_betas(beta_schedule, num_train_timesteps, beta_start, beta_end)
        else:
            betas = _checked_betas(trained_betas, num_train_timesteps)
            self.register_to_config(trained_betas=betas.tolist())
        self.register_to_config(_use_default_values=_true_defaults(self.config))
        self._betas = with_zero_terminal_snr(betas) if rescale_betas_zero_snr else betas

        # The float32 attributes that other pipelines and training scripts read.
        self.betas = self._betas.float()
        self.alphas = (1 - self._betas).float()
        self.alphas_cumprod = self.diffusion.alpha_bar(torch.arange(num_train_timesteps)).float()
        self.one = torch.tensor(1.0)
        self.init_noise_sigma = 1.0
        self.variance_type = variance_type
        self.custom_timesteps = False
        self.num_inference_steps: int | None = None
        self.timesteps = torch.arange(num_train_timesteps).flip(0)
        if self.alphas_cumprod[-1] > MAX_TERMINAL_SIGNAL:
            logger.warning(
                "This schedule ends at alpha_bar = %.2f, not at noise, so samples that start from noise will "
                "be off. Raise beta_end or num_train_timesteps.",
                self.alphas_cumprod[-1],
            )

    @classmethod
    def from_scheduler(cls, scheduler: Any) -> "DDPMScheduler":
        """Return ours, with the settings of any diffusers scheduler for a DDPM."""
        check_is_ddpm(scheduler)
        config = {**scheduler.config, "_use_default_values": _true_defaults(scheduler.config)}
        return cls.from_config({key: value for key, value in config.items() if value is not None})

    @property
    def diffusion(self) -> Diffusion:
        """Built on each use, because callers change the config with `register_to_config`."""
        config = self.config
        return Diffusion(
            self._betas,
            config.prediction_type,
            config.variance_type,
            clip_range=config.clip_sample_range if config.clip_sample else None,
            threshold=(config.dynamic_thresholding_ratio, config.sample_max_value) if config.thresholding else None,
        )

    def grid(self, count: int) -> list[int]:
        """Return the timesteps of a chain of `count` steps."""
        return spaced_timesteps(len(self), count, self.config.timestep_spacing, self.config.steps_offset)

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        timesteps: Sequence[int] | None = None,
    ) -> None:
        if num_inference_steps is not None and timesteps is None:
            chosen = torch.tensor(self.grid(num_inference_steps))
        elif num_inference_steps is None and timesteps is not None:
            chosen = self._checked(timesteps).reshape(-1)
            if len(chosen) == 0 or (chosen.diff() >= 0).any():
                raise InputError("timesteps must hold at least one step, in descending order")
        else:
            raise InputError("give exactly one of num_inference_steps and timesteps")
        self.custom_timesteps = timesteps is not None
        self.num_inference_steps = len(chosen)
        self.timesteps = chosen.to(device)

    def previous_timestep(self, timestep: Timestep) -> Tensor:
        """Return the step after `timestep` in the chain. After the last comes -1, the clean picture."""
        t, chain = self._checked(timestep), self.timesteps.cpu().long()
        if self.num_inference_steps is None:
            return t - 1
        found, position = (t[..., None] == chain).max(dim=-1)
        if not found.all():
            raise InputError(f"timestep {t.tolist()} is not among the {len(chain)} chosen by set_timesteps")
        return torch.cat([chain[1:], torch.tensor([-1])])[position]

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        generator: torch.Generator | list[torch.Generator] | None = None,
        return_dict: bool = True,
    ) -> DDPMSchedulerOutput | tuple[Tensor, Tensor]:
        """Draw x_prev from p(x_prev | x_t). `timestep` is one for the batch or one for each sample."""
        t, diffusion = self._checked(timestep, sample), self.diffusion
        t_prev = self.previous_timestep(t)
        prediction = diffusion.clip(diffusion.predict(model_output, sample, t))
        if (t_prev >= 0).any():
            noise = randn_tensor(sample.shape, generator, sample.device, model_output.dtype)
        else:
            noise = torch.zeros_like(sample)
        dtype = torch.promote_types(sample.dtype, model_output.dtype)
        previous = diffusion.p_sample(prediction, widen(sample), t, t_prev, noise).to(dtype)
        if not return_dict:
            return previous, prediction.x0.to(dtype)
        return DDPMSchedulerOutput(prev_sample=previous, pred_original_sample=prediction.x0.to(dtype))

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Timestep) -> Tensor:
        noisy = self.diffusion.q_sample(original_samples, self._checked(timesteps, original_samples), noise)
        return noisy.to(torch.promote_types(original_samples.dtype, noise.dtype))

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Timestep) -> Tensor:
        velocity = self.diffusion.velocity(sample, self._checked(timesteps, sample), noise)
        return velocity.to(torch.promote_types(sample.dtype, noise.dtype))

    def _checked(self, timesteps: Any, batch: Tensor | None = None) -> Tensor:
        t = torch.as_tensor(timesteps).cpu()
        if ((t < 0) | (t >= len(self)) | (t != t.long())).any():
            raise InputError(f"timesteps must be whole numbers from 0 to {len(self) - 1}; got {t.tolist()}")
        if batch is not None and 1 not in (t.numel(), len(batch)) and t.numel() != len(batch):
            raise InputError(f"got {t.numel()} timesteps for a batch of {len(batch)}")
        return t.long()


def _checked_betas(values: Any, count: int) -> Tensor:
    betas = torch.as_tensor(values, dtype=torch.float64).cpu()
    if betas.shape != (count,):
        raise InputError(f"trained_betas has shape {tuple(betas.shape)}, but num_train_timesteps is {count}")
    if not ((betas > 0).all() and (betas[:-1] < 1).all() and betas[-1] <= 1):
        raise InputError("trained_betas must lie between 0 and 1")
    return betas


def _true_defaults(config: Mapping[str, Any]) -> list[str]:
    """List the settings that have their default. diffusers adds positional ones, which `from_config` would drop."""
    parameters = inspect.signature(DDPMScheduler.__init__).parameters
    return [
        name
        for name in config.get("_use_default_values", [])
        if name in parameters
        and type(config[name]) is type(parameters[name].default)
        and config[name] == parameters[name].default
    ]
