"""Denoising Diffusion Probabilistic Models (Ho, Jain, Abbeel 2020) as a diffusers plugin."""

# Names load on first use, so that `ddpm-hf --help` answers without importing torch.
__lazy_modules__ = [
    *("ddpm_hf.evaluation.scores", "ddpm_hf.hub.upload", "ddpm_hf.objectives", "ddpm_hf.scheduler", "ddpm_hf.unet"),
    *(f"ddpm_hf.models.{name}" for name in ("conditioning", "execution")),
    *(f"ddpm_hf.pipeline.{name}" for name in ("loading", "pipeline", "sample")),
    *(f"ddpm_hf.training.{name}" for name in ("callbacks", "distill", "muon", "run", "train")),
]

import os

from .config.data import DataConfig
from .config.sampling import EvaluationConfig, SampleConfig
from .config.training import DistillConfig, TrainConfig
from .errors import InputError, RunError
from .evaluation.scores import evaluate
from .hub.upload import push
from .models.conditioning import Conditioning
from .models.execution import optimize_unet
from .objectives import training_loss
from .pipeline.loading import load_pipeline
from .pipeline.pipeline import DDPMPipeline
from .pipeline.sample import sample
from .scheduler import DDPMScheduler
from .training.callbacks import TrainCallback, TrainState
from .training.distill import distill
from .training.muon import create_optimizer
from .training.run import TrainResult
from .training.train import train
from .unet import create_unet

__version__ = "0.3.0"
__all__ = [
    "Conditioning",
    "DDPMPipeline",
    "DDPMScheduler",
    "DataConfig",
    "DistillConfig",
    "EvaluationConfig",
    "InputError",
    "RunError",
    "SampleConfig",
    "TrainCallback",
    "TrainConfig",
    "TrainResult",
    "TrainState",
    "create_optimizer",
    "create_unet",
    "distill",
    "evaluate",
    "load_pipeline",
    "optimize_unet",
    "push",
    "sample",
    "train",
    "training_loss",
]

# Some proxies of the Hub ask for a timeout of decades, at which its HTTP client raises "timeout is too large".
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > (_LONGEST_TIMEOUT := 2_000_000):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_LONGEST_TIMEOUT)
