"""The choices that a config leaves open: the paper's, or those that learn soonest."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..config.training import RunConfig, TrainConfig
from ..objectives import fastest_loss, plain_loss

CIFAR_PIXELS = 32 * 32
LARGEST_FOR_CIFAR_NETWORK = 64 * 64
FEW_PICTURES = 2000
# Rates at a first width of 32; fine-tuning takes a share of them.
RATES = {"muon": 4e-3, "adam": 2e-3}
FINE_TUNING_SHARES = {"muon": 0.25, "adam": 0.1}
FAST_BETA2 = 0.95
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


@dataclass(frozen=True)
class Situation:
    """What the defaults depend on."""

    network: str
    width: int
    pixels: int
    pictures: int
    prediction_type: str
    learns_variance: bool
    fine_tunes: bool
    processes: int
    device: torch.device
    is_latent: bool = False
    is_upscaler: bool = False


def _paper(config: TrainConfig, situation: Situation) -> Recipe:
    """Follow appendix B, and the authors' code for the warm-up."""
    rate, batch, steps = (2e-5, 64, 500_000) if situation.network == "lsun256" else (2e-4, 128, 800_000)
    return {
        "optimizer": "adam",
        "learning_rate": rate,
        "lr_scheduler": "constant_with_warmup",
        "lr_warmup_steps": 5000,
        "adam_beta2": 0.999,
        "ema_max_decay": 0.9999,
        "train_batch_size": max(1, batch // (situation.processes * (config.gradient_accumulation_steps or 1))),
        "random_flip": True,
        "augment": False,
        "autoguidance": False,
        "clusters": False,
        "loss": plain_loss(situation.prediction_type, situation.learns_variance),
        "max_train_steps": steps,
    }


def _fast(config: TrainConfig, situation: Situation) -> Recipe:
    on_gpu = situation.device.type == "cuda"
    optimizer = config.optimizer or "muon"
    batch = _batch_size(situation.pixels, on_gpu, situation.is_latent)
    steps = (50_000 if on_gpu else 10_000) // (5 if situation.fine_tunes else 1)
    step_size = (config.train_batch_size or batch) * situation.processes * (config.gradient_accumulation_steps or 1)
    steps_for_the_data = max(LEAST_STEPS, math.ceil(MOST_EPOCHS * situation.pictures / step_size))
    return {
        "optimizer": optimizer,
        "learning_rate": default_rate(optimizer, situation.width, situation.fine_tunes),
        "lr_scheduler": "inverse_sqrt",
        "lr_warmup_steps": 20,
        "adam_beta2": FAST_BETA2,
        "ema_max_decay": 0.9999,
        "train_batch_size": batch,
        "random_flip": situation.is_upscaler,
        "augment": not (config.allow_copies or situation.is_upscaler),  # its crops hardly repeat
        "autoguidance": not (situation.is_upscaler or (situation.fine_tunes and config.pairing_kind)),
        "clusters": situation.is_latent,
        # An upscaler's few steps are all at high noise, where `balanced` draws few timesteps.
        "loss": (plain_loss if situation.is_upscaler else fastest_loss)(
            situation.prediction_type, situation.learns_variance
        ),
        "max_train_steps": steps if situation.is_upscaler else min(steps, steps_for_the_data),
        "ema_exponent": FINE_TUNING_EMA_EXPONENT if situation.fine_tunes else EMA_EXPONENT,
    }


def distillation_recipe(config: RunConfig, width: int, shape: tuple[int, int, int], device: torch.device) -> Recipe:
    """Return the defaults of a distillation. `width` is the network's first."""
    on_gpu = device.type == "cuda"
    optimizer = config.optimizer or "muon"
    return {
        "optimizer": optimizer,
        "learning_rate": default_rate(optimizer, width, fine_tunes=True),
        "lr_scheduler": "linear",
        "lr_warmup_steps": 10,
        "adam_beta2": FAST_BETA2,
        "ema_max_decay": 0.9999,
        "ema_exponent": EMA_EXPONENT,
        "train_batch_size": _batch_size(shape[1] * shape[2], on_gpu),
        "max_train_steps": 10_000 if on_gpu else 2000,
    }


def default_rate(optimizer: str, width: int, fine_tunes: bool = False) -> float:
    """Return the learning rate for a network whose first layer has `width` channels."""
    rate = RATES[optimizer] * math.sqrt(32 / width)
    return float(f"{rate * FINE_TUNING_SHARES[optimizer] if fine_tunes else rate:.2g}")


def _batch_size(pixels: int, on_gpu: bool, is_latent: bool = False) -> int:
    """Choose a batch. Latents are so small that a CPU would spend much of a step of 16 on the optimizer."""
    default, least = (128, 8) if on_gpu else (16, 4)
    most = 2 * default if is_latent and not on_gpu else default
    return max(least, min(most, 2 * default * CIFAR_PIXELS // pixels))


def default_recipe(config: TrainConfig, situation: Situation) -> Recipe:
    return (_paper if config.recipe == "paper" else _fast)(config, situation)
