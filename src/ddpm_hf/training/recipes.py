"""The choices that a config leaves open: the paper's, or those that learn soonest."""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch

from .config import TrainConfig

CIFAR_PIXELS = 32 * 32
LARGEST_FOR_CIFAR_NETWORK = 64 * 64
FEW_PICTURES = 2000
# Rates at a first width of 32; fine-tuning takes a share of them.
RATES, FINE_TUNING_SHARES = {"muon": 4e-3, "adam": 2e-3}, {"muon": 0.25, "adam": 0.1}
# The average spans about 1 / (exponent + 2) of the run so far. A pretrained model has no bad start to forget, and
# the jitter of a short average tints its samples.
EMA_EXPONENT, FINE_TUNING_EMA_EXPONENT = 16, 5


@dataclass(frozen=True)
class Recipe:
    """`TrainConfig`'s fields of the same names, decided, and `EmaSchedule`'s exponent."""

    optimizer: str
    learning_rate: float
    lr_scheduler: str
    lr_warmup_steps: int
    adam_beta2: float
    ema_max_decay: float
    train_batch_size: int
    random_flip: bool
    loss: str
    max_train_steps: int | None
    max_train_minutes: float | None = None
    ema_exponent: int | None = None


def default_network(recipe: str, pixels: int, pictures: int, device: torch.device) -> str:
    if recipe == "fast" and device.type == "cpu":
        return "tiny"
    if recipe == "fast" and (device.type != "cuda" or pictures < FEW_PICTURES):
        return "small"
    return "cifar10" if pixels <= LARGEST_FOR_CIFAR_NETWORK else "lsun256"


def default_process(config: TrainConfig, network: str) -> tuple[str, str]:
    """The prediction type and the variance type."""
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


def _paper(config: TrainConfig, situation: Situation) -> Recipe:
    """Appendix B, and the authors' code for the warm-up."""
    rate, batch, steps = (2e-5, 64, 500_000) if situation.network == "lsun256" else (2e-4, 128, 800_000)
    return Recipe(
        optimizer="adam",
        learning_rate=rate,
        lr_scheduler="constant_with_warmup",
        lr_warmup_steps=5000,
        adam_beta2=0.999,
        ema_max_decay=0.9999,
        train_batch_size=max(1, batch // (situation.processes * config.gradient_accumulation_steps)),
        random_flip=True,
        loss=_plain_loss(situation),
        max_train_steps=steps,
    )


def _fast(config: TrainConfig, situation: Situation) -> Recipe:
    on_gpu = situation.device.type == "cuda"
    most, least = (128, 8) if on_gpu else (16, 4)
    optimizer = config.optimizer or "muon"
    rate = RATES[optimizer] * math.sqrt(32 / situation.width)
    return Recipe(
        optimizer=optimizer,
        learning_rate=float(f"{rate * FINE_TUNING_SHARES[optimizer] if situation.fine_tunes else rate:.2g}"),
        lr_scheduler="inverse_sqrt",
        lr_warmup_steps=20,
        adam_beta2=0.95,
        ema_max_decay=0.9999,
        train_batch_size=max(least, min(most, 2 * most * CIFAR_PIXELS // situation.pixels)),
        random_flip=False,
        loss="balanced" if situation.prediction_type == "v_prediction" else _plain_loss(situation),
        max_train_steps=(50_000 if on_gpu else 10_000) // (5 if situation.fine_tunes else 1),
        ema_exponent=FINE_TUNING_EMA_EXPONENT if situation.fine_tunes else EMA_EXPONENT,
    )


def _plain_loss(situation: Situation) -> str:
    return "bound" if situation.prediction_type == "mu" else "hybrid" if situation.learns_variance else "simple"


def decide(config: TrainConfig, situation: Situation, earlier: dict[str, Any] | None) -> Recipe:
    """What the config gives wins; then what a resumed run had; then the recipe's default."""
    names = [spec.name for spec in fields(Recipe)]
    recipe = (_paper if config.recipe == "paper" else _fast)(config, situation)
    if earlier:
        recipe = replace(recipe, **{name: earlier[name] for name in names if name in earlier})
    given = {name: getattr(config, name) for name in names if getattr(config, name, None) is not None}
    if config.max_train_steps or config.max_train_minutes or config.num_epochs:
        given |= {"max_train_steps": config.max_train_steps, "max_train_minutes": config.max_train_minutes}
    recipe = replace(recipe, **given)
    if config.num_epochs and not config.max_train_steps:
        each_step = recipe.train_batch_size * config.gradient_accumulation_steps * situation.processes
        recipe = replace(recipe, max_train_steps=math.ceil(config.num_epochs * situation.pictures / each_step))
    return recipe


def settings(config: TrainConfig, recipe: Recipe, **more: Any) -> dict[str, Any]:
    """Everything that shapes the weights, as a checkpoint records it and a resume compares it."""
    names = (
        *("recipe", "seed", "gradient_accumulation_steps", "adam_beta1", "adam_epsilon", "adam_weight_decay"),
        *("max_grad_norm", "use_ema", "ema_inv_gamma", "ema_power", "label_dropout"),
    )
    return {name: getattr(config, name) for name in names} | asdict(recipe) | more
