"""Every setting of a run. The names are the command line's flags; None leaves the choice open.

A resumed run then keeps its own value, and a new one takes the recipe's or the default that `--help` shows.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ..errors import InputError, flag
from .data import DataConfig
from .options import HubOptions, ModelOptions, fixed, kept, option, option_of
from .sampling import SMALL_DINO

AUTOENCODER = "stabilityai/sd-vae-ft-mse"
LENGTHS = ("max_train_steps", "max_train_minutes", "num_epochs")
DIFFUSERS_RATES = ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial")


@dataclass(frozen=True, kw_only=True)
class RunConfig(ModelOptions, HubOptions):
    """What every kind of run takes, whatever it optimises."""

    command: ClassVar[str]  # which command made the run
    can_resume: ClassVar[bool] = True

    output_dir: str | Path = option("ddpm-model", "where the model, checkpoints and logs go", group="run")
    overwrite_output_dir: bool = option(False, "replace the run that is there, once the new one has a checkpoint")
    resume_from_checkpoint: str | Path | None = option(None, "a checkpoint folder, or `latest`")
    seed: int = kept(0, "fixes the first weights and every random draw", within=(0,))
    max_train_steps: int | None = kept(None, "stop at this optimizer step", within=(1,))
    max_train_minutes: float | None = kept(None, "stop after this much training, resumes included", within=(1e-4,))

    train_batch_size: int = kept(None, "pictures for each device and pass", within=(1, 65_536), group="optimisation")
    gradient_accumulation_steps: int = kept(1, "passes for each optimizer step", within=(1, 4096))
    optimizer: str = fixed(None, "`muon` takes the inner layers and leaves the rest to Adam", choices=("muon", "adam"))
    learning_rate: float = kept(None, "the peak learning rate", within=(0,))
    lr_scheduler: str = kept(None, "how the rate changes after warm-up", choices=("inverse_sqrt", *DIFFUSERS_RATES))
    lr_warmup_steps: int = kept(None, "optimizer steps over which the rate rises", within=(0,))
    adam_beta1: float = kept(0.9, "Adam's beta1", within=(0, 0.99999))
    adam_beta2: float = kept(None, "Adam's beta2", within=(0, 0.9999999))
    adam_epsilon: float = kept(1e-8, "Adam's epsilon", within=(1e-30,))
    adam_weight_decay: float = kept(0.0, "decoupled weight decay", within=(0,))
    max_grad_norm: float = kept(1.0, "clip the gradient to this norm; 0 for no clipping", within=(0,))
    use_ema: bool = kept(True, "save a moving average of the weights")
    ema_max_decay: float = kept(0.9999, "the average's largest decay", within=(0, 1))
    ema_inv_gamma: float | None = kept(None, "with --ema_power, warm the average up as diffusers does", within=(1e-9,))
    ema_power: float | None = kept(None, "see --ema_inv_gamma", within=(0,))

    mixed_precision: str = kept(
        "auto",
        "`auto` is bf16 where the hardware has it, and fp16 on older NVIDIA cards",
        choices=("auto", "no", "bf16", "fp16"),
        group="hardware",
    )
    gradient_checkpointing: bool = kept(False, "recompute activations to save memory")
    compile: bool = kept(False, "use torch.compile, which helps only networks that our kernels do not cover")

    checkpointing_steps: int | None = kept(
        None, "steps between checkpoints (default: one every 10 minutes)", within=(1,), group="records"
    )
    checkpoints_total_limit: int | None = kept(
        None, "checkpoints to keep (default: all with --checkpointing_steps, otherwise 3)", within=(1,)
    )
    eval_batch_size: int = kept(16, "pictures in a preview", within=(1, 1024))
    logging_steps: int = kept(10, "steps for each line of log.jsonl", within=(1,))
    logger: str | None = kept(None, "one of Accelerate's trackers, such as tensorboard or wandb")
    logging_dir: str | Path = kept("logs", "the tracker's folder, inside --output_dir")
    tracker_project_name: str = kept("ddpm-hf", "the tracker's project")
    run_name: str | None = kept(None, "the run's name in wandb or MLflow, and its card's title until it is pushed")

    push_to_hub: bool = option(False, "upload the model and its card at the end", group="publishing")
    license: str | None = kept(None, "the model's licence for the card, such as mit")

    # What the run finds out for itself.
    processes: int = kept(None, "")
    precision: str = kept(None, "")  # fp32, bf16 or fp16
    network: str = kept(None, "")  # a preset's name, "custom" or "pretrained"
    ema_exponent: int | None = kept(None, "")  # see `ema_decay_at`
    has_default_length: bool = kept(None, "")

    def __post_init__(self) -> None:
        super().__post_init__()
        project = self.tracker_project_name
        if project is not None and (project in ("", ".", "..") or {"/", "\\"} & set(project)):
            raise InputError(f"{flag('tracker_project_name')} also names a folder, so it cannot be {project!r}")

    @property
    def has_length(self) -> bool:
        return any(getattr(self, name, None) for name in LENGTHS)

    @property
    def passes(self) -> int:
        """Forward and backward passes in one step, over all processes."""
        return self.gradient_accumulation_steps * self.processes

    @property
    def pictures_per_step(self) -> int:
        return self.train_batch_size * self.passes

    def progress(self, step: int, seconds: float) -> float:
        """Return the share of the run's steps or minutes that is spent, whichever is larger."""
        steps, minutes = self.max_train_steps, self.max_train_minutes
        return max(step / steps if steps else 0, seconds / (60 * minutes) if minutes else 0)

    def describe_length(self) -> str:
        limits = {"steps": self.max_train_steps, "minutes": self.max_train_minutes}
        return " or ".join(f"{limit:,.12g} {unit}" for unit, limit in limits.items() if limit)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunConfig, DataConfig):
    """The flags of `ddpm-hf train`, under the same names. A field that is None is left to the run or its recipe."""

    command: ClassVar[str] = "train"

    random_flip: bool = kept(None, "mirror pictures at random (default: only in the paper's recipe)", group="data")

    augment: bool = kept(
        None, "augment pictures and raise dropout once each has been seen often (default: in the fast recipe)"
    )

    class_conditional: bool = fixed(
        False, "learn the classes of the label column or the folder names", group="conditioning"
    )
    label_dropout: float = kept(
        0.1, "share of pictures shown without their class or condition, for guidance", within=(0, 1)
    )
    clusters: bool = fixed(
        None,
        "group the pictures by pretrained features and learn each group, which improves samples (default: with "
        "--latent, in the fast recipe)",
    )
    dinov2_model: str | None = option(None, f"the network for that: a Hub id or a folder (default: {SMALL_DINO})")
    degraded_share: float = kept(0.25, "share of an upscaler's conditions that get blur, noise and JPEG", within=(0, 1))

    recipe: str = fixed("fast", "`paper` is the paper's; `fast` learns sooner", choices=("fast", "paper"), group="run")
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
    loss: str = kept(
        None, "the loss; docs/training.md describes each", choices=("balanced", "simple", "bound", "hybrid")
    )
    ddpm_num_steps: int | None = option(None, "T (default: 1000); the betas are scaled to it", within=(2, 100_000))
    ddpm_beta_schedule: str | None = option(
        None,
        "the noise schedule (default: linear)",
        choices=("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace"),
    )

    save_model_epochs: int | None = kept(
        None, "also export, and push, every so many epochs", within=(1,), group="records"
    )
    save_images_epochs: int | None = kept(
        None, "preview every so many epochs (default: as often as costs 2% of the run's time)", within=(1,)
    )
    ddpm_num_inference_steps: int | None = kept(None, "sampling steps for a preview (default: 15)", within=(1,))
    autoguidance: bool = kept(
        None, "save an earlier state as a guide, which improves samples (default: in the fast recipe)"
    )
    tune: bool | None = kept(None, "fit the fast sampler at the end (default: if that adds under 5% to the time)")

    data_credit: str | None = kept(None, "who made the pictures, for the card", group="publishing")

    has_own_loss: bool = kept(None, "")  # a Python caller's, in place of `loss`
    has_default_dropout: bool = kept(None, "")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_one_of("choose the network", "model", "model_config_name_or_path", "pretrained_model_name_or_path")
        if self.autoencoder and self.latent is False:
            raise InputError(f"{flag('autoencoder')} has no effect with {flag('latent', False)}")
        if self.label_dropout == 1:
            raise InputError(f"{flag('label_dropout', 1)} would hide every class from the network; give less")


@dataclass(frozen=True, kw_only=True)
class DistillConfig(RunConfig):
    """The flags of `ddpm-hf distill`, under the same names. A field that is None is left to the run or its recipe."""

    command: ClassVar[str] = "distill"

    output_dir: str | Path = option("ddpm-student", "where the student, checkpoints and logs go", group="run")
    num_inference_steps: int = fixed(3, "the student's steps", within=(1, 8), group="student")
    guidance_scale: float = fixed(1.0, "the teacher's guidance, which the student bakes in", within=(0,))
    autoguidance_scale: float = fixed(
        None, "the teacher's autoguidance, which it also bakes in; 1 is none (default: the teacher's own)", within=(0,)
    )
    condition_image: str | Path | None = option(None, "for a paired teacher: a folder of conditions to practise on")
    cache_dir: str | Path | None = option_of(DataConfig, "cache_dir")
