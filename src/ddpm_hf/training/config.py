"""Every setting of a run. The names are the command line's flags; None leaves the choice open.

A resumed run then keeps its own value, and a new one takes the recipe's or the default that `--help` shows.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ..data.config import DataConfig
from ..errors import InputError, flag
from ..runtime.options import HubOptions, ModelOptions, kept_option, option, option_of

AUTOENCODER = "stabilityai/sd-vae-ft-mse"
LR_SCHEDULERS = (
    "inverse_sqrt",
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
)


@dataclass(frozen=True, kw_only=True)
class RunConfig(ModelOptions, HubOptions):
    """What every kind of run takes, whatever it optimises."""

    command: ClassVar[str]  # which command made the run

    output_dir: str | Path = option("ddpm-model", "where the model, checkpoints and logs go", group="run")
    overwrite_output_dir: bool = option(False, "replace the run that is there, once the new one has a checkpoint")
    resume_from_checkpoint: str | Path | None = option(None, "a checkpoint folder, or `latest`")
    seed: int | None = kept_option(0, "fixes the first weights and every random draw", within=(0,))
    max_train_steps: int | None = option(None, "stop at this optimizer step", within=(1,))
    max_train_minutes: float | None = option(None, "stop after this much training, resumes included", within=(1e-4,))

    train_batch_size: int | None = option(
        None, "pictures for each device and pass", within=(1, 65_536), group="optimisation"
    )
    gradient_accumulation_steps: int | None = kept_option(1, "passes for each optimizer step", within=(1, 4096))
    optimizer: str | None = option(
        None, "`muon` takes the inner layers and leaves the rest to Adam", choices=("muon", "adam")
    )
    learning_rate: float | None = option(None, "the peak learning rate", within=(0,))
    lr_scheduler: str | None = option(None, "how the rate changes after warm-up", choices=LR_SCHEDULERS)
    lr_warmup_steps: int | None = option(None, "optimizer steps over which the rate rises", within=(0,))
    adam_beta1: float | None = kept_option(0.9, "Adam's beta1", within=(0, 0.99999))
    adam_beta2: float | None = option(None, "Adam's beta2", within=(0, 0.9999999))
    adam_epsilon: float | None = kept_option(1e-8, "Adam's epsilon", within=(1e-30,))
    adam_weight_decay: float | None = kept_option(0.0, "decoupled weight decay", within=(0,))
    max_grad_norm: float | None = kept_option(1.0, "clip the gradient to this norm; 0 for no clipping", within=(0,))
    use_ema: bool | None = kept_option(True, "save a moving average of the weights")
    ema_max_decay: float | None = option(None, "the average's largest decay", within=(0, 1))
    ema_inv_gamma: float | None = option(
        None, "with --ema_power, warm the average up as diffusers does", within=(1e-9,)
    )
    ema_power: float | None = option(None, "see --ema_inv_gamma", within=(0,))

    mixed_precision: str | None = kept_option(
        "auto",
        "`auto` is bf16 where the hardware has it, and fp16 on older NVIDIA cards",
        choices=("auto", "no", "bf16", "fp16"),
        group="hardware",
    )
    gradient_checkpointing: bool | None = kept_option(False, "recompute activations to save memory")
    compile: bool | None = kept_option(
        False, "use torch.compile, which helps only networks that our kernels do not cover"
    )

    checkpointing_steps: int | None = option(
        None, "steps between checkpoints (default: one every 10 minutes)", within=(1,), group="records"
    )
    checkpoints_total_limit: int | None = option(
        None, "checkpoints to keep (default: all with --checkpointing_steps, otherwise 3)", within=(1,)
    )
    eval_batch_size: int | None = kept_option(16, "pictures in a preview", within=(1, 1024))
    logging_steps: int | None = kept_option(10, "steps for each line of log.jsonl", within=(1,))
    logger: str | None = option(None, "one of Accelerate's trackers, such as tensorboard or wandb")
    logging_dir: str | Path | None = kept_option("logs", "the tracker's folder, inside --output_dir")

    push_to_hub: bool = option(False, "upload the model and its card at the end", group="publishing")
    license: str | None = option(None, "the model's licence for the card, such as mit")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunConfig, DataConfig):
    """The flags of `ddpm-hf train`, under the same names. A field that is None is left to the run or its recipe."""

    command: ClassVar[str] = "train"

    center_crop: bool | None = option_of(DataConfig, "center_crop", kept=True)
    preserve_input_precision: bool | None = option_of(DataConfig, "preserve_input_precision", kept=True)
    skip_damaged: bool | None = option_of(DataConfig, "skip_damaged", kept=True)
    dataloader_num_workers: int | None = option_of(DataConfig, "dataloader_num_workers", kept=True)
    random_flip: bool | None = option(
        None, "mirror pictures at random (default: only in the paper's recipe)", group="data"
    )

    augment: bool | None = option(
        None, "augment pictures and raise dropout once each has been seen often (default: in the fast recipe)"
    )

    class_conditional: bool | None = kept_option(
        False, "learn the classes of the label column or the folder names", group="conditioning"
    )
    label_dropout: float | None = kept_option(
        0.1, "share of pictures shown without their class or condition, for guidance", within=(0, 1)
    )
    condition_from: str | None = option(
        None, "make each picture's condition from the picture itself", choices=("downscale2", "downscale4", "grey")
    )

    recipe: str | None = kept_option(
        "fast", "`paper` is the paper's; `fast` learns sooner", choices=("fast", "paper"), group="run"
    )
    num_epochs: int | None = option(None, "stop after this many passes, unless --max_train_steps is given", within=(1,))

    model: str | None = option(
        None,
        "the network (default: chosen for the data and the hardware)",
        choices=("tiny", "latent", "small", "cifar10", "lsun256"),
        group="model",
    )
    model_config_name_or_path: str | Path | None = option(None, "a UNet2DModel config, in place of --model")
    pretrained_model_name_or_path: str | Path | None = option(None, "a DDPM checkpoint to fine-tune")
    latent: bool | None = option(None, "diffuse in a pretrained autoencoder's latent space; for large photographs")
    autoencoder: str | Path | None = option(None, f"that AutoencoderKL: a Hub id or a folder (default: {AUTOENCODER})")
    dropout: float | None = option(None, "dropout in the residual blocks (default: the network's)", within=(0, 0.99))
    prediction_type: str | None = option(
        None,
        "what the network outputs: the noise, the picture, v or the posterior mean",
        choices=("epsilon", "sample", "v_prediction", "mu"),
    )
    variance_type: str | None = option(
        None, "the variance of each reverse step", choices=("fixed_small", "fixed_large", "learned_range")
    )
    loss: str | None = option(
        None, "the loss; docs/training.md describes each", choices=("balanced", "simple", "bound", "hybrid")
    )
    ddpm_num_steps: int | None = option(None, "T (default: 1000); the betas are scaled to it", within=(2, 100_000))
    ddpm_beta_schedule: str | None = option(
        None,
        "the noise schedule (default: linear)",
        choices=("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace"),
    )

    save_model_epochs: int | None = option(
        None, "also export, and push, every so many epochs", within=(1,), group="records"
    )
    save_images_epochs: int | None = option(
        None, "preview every so many epochs (default: as often as costs 2% of the run's time)", within=(1,)
    )
    ddpm_num_inference_steps: int | None = option(None, "sampling steps for a preview (default: 15)", within=(1,))
    autoguidance: bool | None = option(
        None, "save an earlier state as a guide, which improves samples (default: in the fast recipe, from scratch)"
    )
    tune: bool | None = option(None, "fit the fast sampler at the end (default: if that adds under 5% to the time)")

    data_credit: str | None = option(None, "who made the pictures, for the card", group="publishing")

    def __post_init__(self) -> None:
        super().__post_init__()
        networks = ("model", "model_config_name_or_path", "pretrained_model_name_or_path")
        if len(given := [flag(name) for name in networks if getattr(self, name) is not None]) > 1:
            raise InputError(f"{' and '.join(given)} each choose the network; give one")
        if self.condition_from and (self.condition_dir or self.condition_column):
            raise InputError(f"{flag('condition_from')} makes the conditions, so no others can be named beside it")
        if self.autoencoder and self.latent is False:
            raise InputError(f"{flag('autoencoder')} has no effect with {flag('latent', False)}")
        if self.label_dropout == 1:
            raise InputError(f"{flag('label_dropout', 1)} would hide every class from the network; give less")


@dataclass(frozen=True, kw_only=True)
class DistillConfig(RunConfig):
    """The flags of `ddpm-hf distill`, under the same names. A field that is None is left to the run or its recipe."""

    command: ClassVar[str] = "distill"

    output_dir: str | Path = option("ddpm-student", "where the student, checkpoints and logs go", group="run")
    num_inference_steps: int | None = kept_option(3, "the student's steps", within=(1, 8), group="student")
    guidance_scale: float | None = kept_option(1.0, "the teacher's guidance, which the student bakes in", within=(0,))
    autoguidance_scale: float | None = option(
        None, "the teacher's autoguidance, which it also bakes in; 1 is none (default: the teacher's own)", within=(0,)
    )
    condition_image: str | Path | None = option(None, "for a paired teacher: a folder of conditions to practise on")
    cache_dir: str | Path | None = option_of(DataConfig, "cache_dir")
