"""Denoising Diffusion Probabilistic Models (Ho, Jain, Abbeel 2020) as a diffusers plugin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "DDPMPipeline",
    "DDPMScheduler",
    "DataConfig",
    "EvaluationConfig",
    "InputError",
    "TrainConfig",
    "create_unet",
    "evaluate",
    "load_pipeline",
    "push",
    "train",
]

# Names load on first use, so that `ddpm-hf --help` answers without importing torch.
_HOMES = {
    "DDPMPipeline": "pipeline",
    "DDPMScheduler": "scheduler",
    "DataConfig": "data.config",
    "EvaluationConfig": "evaluation.config",
    "InputError": "errors",
    "TrainConfig": "training.config",
    "create_unet": "unet",
    "evaluate": "evaluation.scores",
    "load_pipeline": "loading",
    "push": "hub.upload",
    "train": "training.run",
}

if TYPE_CHECKING:
    from .data.config import DataConfig
    from .errors import InputError
    from .evaluation.config import EvaluationConfig
    from .evaluation.scores import evaluate
    from .hub.upload import push
    from .loading import load_pipeline
    from .pipeline import DDPMPipeline
    from .scheduler import DDPMScheduler
    from .training.config import TrainConfig
    from .training.run import train
    from .unet import create_unet


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
