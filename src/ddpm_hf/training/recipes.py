"""The choices that a config leaves open: the paper's, or those that learn soonest."""

import math
from typing import Any

import torch

from ..config.training import RunConfig, TrainConfig
from ..objectives import fastest_loss, plain_loss
from ..pipeline.pipeline import DDPMPipeline
from .muon import FAST_BETA2, default_rate

CIFAR_PIXELS = 32 * 32
LARGEST_FOR_CIFAR_NETWORK = 64 * 64
FEW_PICTURES = 2000
# The average spans about 1 / (exponent + 2) of the run so far. A pretrained model has no bad start to forget, and
# the jitter of a short average tints its samples.
EMA_EXPONENT = 16
FINE_TUNING_EMA_EXPONENT = 5
# A run of default length shows each picture at most so often, unless that makes too few steps to learn anything.
MOST_EPOCHS = 2000
LEAST_STEPS = 1000


Recipe = dict[str, Any]  # values for the fields of a config that are still open


def default_network(recipe: str | None, pixels: int, pictures: int, device: torch.device, is_latent: bool) -> str:
    if recipe == "fast" and device.type == "cpu":
        return "latent" if is_latent else "tiny"
    if recipe == "fast" and (device.type != "cuda" or pictures < FEW_PICTURES):
        return "small"
    return "cifar10" if pixels <= LARGEST_FOR_CIFAR_NETWORK else "lsun256"


def default_process(config: TrainConfig, network: str) -> tuple[str, str]:
    """Choose the prediction type and the variance type."""
    is_paper = config.recipe == "paper"
    variance = "fixed_large" if is_paper and network != "lsun256" else "fixed_small"
    return (
        config.prediction_type or ("epsilon" if is_paper else "v_prediction"),
        config.variance_type or ("learned_range" if config.loss == "hybrid" else variance),
    )


def training_recipe(config: TrainConfig, pipeline: DDPMPipeline, pictures: int, device: torch.device) -> Recipe:
    """Return the defaults for training `pipeline` on so many pictures."""
    return _paper(config, pipeline) if config.recipe == "paper" else _fast(config, pipeline, pictures, device)


def _paper(config: TrainConfig, pipeline: DDPMPipeline) -> Recipe:
    """Follow appendix B, and the authors' code for the warm-up."""
    rate, batch, steps = (2e-5, 64, 500_000) if config.network == "lsun256" else (2e-4, 128, 800_000)
    return {
        "optimizer": "adam",
        "learning_rate": rate,
        "lr_scheduler": "constant_with_warmup",
        "lr_warmup_steps": 5000,
        "adam_beta2": 0.999,
        "train_batch_size": max(1, batch // config.passes),
        "random_flip": True,
        "augment": False,
        "autoguidance": False,
        "clusters": False,
        "loss": plain_loss(pipeline.diffusion),
        "max_train_steps": steps,
    }


def _fast(config: TrainConfig, pipeline: DDPMPipeline, pictures: int, device: torch.device) -> Recipe:
    on_gpu, fine_tunes, upscales = device.type == "cuda", config.network == "pretrained", pipeline.is_upscaler
    batch = _batch_size(pipeline, on_gpu, pipeline.is_latent)
    steps = (50_000 if on_gpu else 10_000) // (5 if fine_tunes else 1)
    step_size = (config.train_batch_size or batch) * config.passes
    steps_for_the_data = max(LEAST_STEPS, math.ceil(MOST_EPOCHS * pictures / step_size))
    # An upscaler's few steps are all at high noise, where `balanced` draws few timesteps. A trained network of ε keeps
    # the paper's loss, since `balanced` is known to help it only while it is young.
    is_plain = upscales or (fine_tunes and pipeline.diffusion.prediction_type == "epsilon")
    return _optimizer(config, pipeline, fine_tunes) | {
        "lr_scheduler": "inverse_sqrt",
        "lr_warmup_steps": 20,
        "train_batch_size": batch,
        "random_flip": upscales,
        "augment": not (config.allow_copies or upscales),  # its crops hardly repeat
        "autoguidance": not (upscales or (fine_tunes and pipeline.pairing)),
        "clusters": pipeline.is_latent,
        "loss": (plain_loss if is_plain else fastest_loss)(pipeline.diffusion),
        "max_train_steps": steps if upscales else min(steps, steps_for_the_data),
        "ema_exponent": FINE_TUNING_EMA_EXPONENT if fine_tunes else EMA_EXPONENT,
    }


def distillation_recipe(config: RunConfig, teacher: DDPMPipeline, device: torch.device) -> Recipe:
    """Return the defaults of a distillation."""
    on_gpu = device.type == "cuda"
    return _optimizer(config, teacher, fine_tunes=True) | {
        "lr_scheduler": "linear",
        "lr_warmup_steps": 10,
        "ema_exponent": EMA_EXPONENT,
        "train_batch_size": _batch_size(teacher, on_gpu),
        "max_train_steps": 10_000 if on_gpu else 2000,
    }


def _optimizer(config: RunConfig, pipeline: DDPMPipeline, fine_tunes: bool) -> Recipe:
    optimizer = config.optimizer or "muon"
    rate = default_rate(optimizer, pipeline.unet.config.block_out_channels[0], fine_tunes)
    return {"optimizer": optimizer, "learning_rate": rate, "adam_beta2": FAST_BETA2}


def _batch_size(pipeline: DDPMPipeline, on_gpu: bool, is_latent: bool = False) -> int:
    """Choose a batch. Latents are so small that a CPU would spend much of a step of 16 on the optimizer."""
    default, least = (128, 8) if on_gpu else (16, 4)
    most = 2 * default if is_latent and not on_gpu else default
    return max(least, min(most, 2 * default * CIFAR_PIXELS // math.prod(pipeline.sample_shape[1:])))
