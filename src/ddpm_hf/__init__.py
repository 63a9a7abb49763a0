"""Denoising Diffusion Probabilistic Models (Ho, Jain, Abbeel 2020) as a diffusers plugin."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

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

# Names load on first use, so that `ddpm-hf --help` answers without importing torch.
_HOMES = {
    "DDPMPipeline": "pipeline.pipeline",
    "DDPMScheduler": "scheduler",
    "DataConfig": "config.data",
    "EvaluationConfig": "config.sampling",
    "InputError": "errors",
    "TrainConfig": "config.training",
    "create_unet": "unet",
    "distill": "training.distill",
    "DistillConfig": "config.training",
    "evaluate": "evaluation.scores",
    "load_pipeline": "pipeline.loading",
    "push": "hub.upload",
    "train": "training.train",
    "Conditioning": "models.conditioning",
    "RunError": "errors",
    "SampleConfig": "config.sampling",
    "TrainCallback": "training.callbacks",
    "TrainResult": "training.run",
    "TrainState": "training.callbacks",
    "sample": "pipeline.sample",
    "create_optimizer": "training.muon",
    "optimize_unet": "models.execution",
    "training_loss": "training.loss",
}

if TYPE_CHECKING:
    from .config.data import DataConfig
    from .config.sampling import EvaluationConfig, SampleConfig
    from .config.training import DistillConfig, TrainConfig
    from .errors import InputError, RunError
    from .evaluation.scores import evaluate
    from .hub.upload import push
    from .models.conditioning import Conditioning
    from .models.execution import optimize_unet
    from .pipeline.loading import load_pipeline
    from .pipeline.pipeline import DDPMPipeline
    from .pipeline.sample import sample
    from .scheduler import DDPMScheduler
    from .training.callbacks import TrainCallback, TrainState
    from .training.distill import distill
    from .training.loss import training_loss
    from .training.muon import create_optimizer
    from .training.run import TrainResult
    from .training.train import train
    from .unet import create_unet


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
