"""Denoising Diffusion Probabilistic Models (Ho, Jain, Abbeel 2020) as a diffusers plugin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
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
    "create_unet",
    "distill",
    "evaluate",
    "load_pipeline",
    "push",
    "sample",
    "train",
]

# Names load on first use, so that `ddpm-hf --help` answers without importing torch.
_HOMES = {
    "DDPMPipeline": "pipeline.pipeline",
    "DDPMScheduler": "scheduler",
    "DataConfig": "data.config",
    "EvaluationConfig": "evaluation.config",
    "InputError": "errors",
    "TrainConfig": "training.config",
    "create_unet": "unet",
    "distill": "training.tasks.distillation.setup",
    "DistillConfig": "training.config",
    "evaluate": "evaluation.scores",
    "load_pipeline": "pipeline.loading",
    "push": "hub.upload",
    "train": "training.tasks.denoising.setup",
    "Conditioning": "models.conditioning",
    "RunError": "errors",
    "SampleConfig": "pipeline.config",
    "TrainCallback": "training.callbacks.base",
    "TrainResult": "training.run",
    "TrainState": "training.state",
    "sample": "pipeline.folders",
}

if TYPE_CHECKING:
    from .data.config import DataConfig
    from .errors import InputError, RunError
    from .evaluation.config import EvaluationConfig
    from .evaluation.scores import evaluate
    from .hub.upload import push
    from .models.conditioning import Conditioning
    from .pipeline.config import SampleConfig
    from .pipeline.folders import sample
    from .pipeline.loading import load_pipeline
    from .pipeline.pipeline import DDPMPipeline
    from .scheduler import DDPMScheduler
    from .training.callbacks.base import TrainCallback
    from .training.config import DistillConfig, TrainConfig
    from .training.run import TrainResult
    from .training.state import TrainState
    from .training.tasks.denoising.setup import train
    from .training.tasks.distillation.setup import distill
    from .unet import create_unet


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
