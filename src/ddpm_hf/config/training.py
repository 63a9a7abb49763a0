"""Every setting of a run. The names are the command line's flags; None leaves the choice open.

A resumed run then keeps its own value, and a new one takes the recipe's or the default that `--help` shows.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ..errors import InputError, flag
from .data import DataConfig
from .options import HubOptions, ModelOptions, option, option_of
from .sampling import SMALL_DINO

AUTOENCODER = "stabilityai/sd-vae-ft-mse"
LENGTHS = ("max_train_steps", "max_train_minutes", "num_epochs")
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
    can_resume: ClassVar[bool] = True

    output_dir: str | Path = option("ddpm-model", "where the model, checkpoints and logs go", group="run")
    overwrite_output_dir: bool = option(False, "replace the run that is there, once the new one has a checkpoint")
    resume_from_checkpoint: str | Path | None = option(None, "a checkpoint folder, or `latest`")
    seed: int = option(0, "fixes the first weights and every random draw", resume="kept", within=(0,))
    max_train_steps: int | None = option(None, "stop at this optimizer step", resume="kept", within=(1,))
    max_train_minutes: float | None = option(
        None, "stop after this much training, resumes included", resume="kept", within=(1e-4,)
    )

    train_batch_size: int = option(
        None, "pictures for each device and pass", resume="kept", within=(1, 65_536), group="optimisation"
    )
    gradient_accumulation_steps: int = option(1, "passes for each optimizer step", resume="kept", within=(1, 4096))
    optimizer: str = option(
        None, "`muon` takes the inner layers and leaves the rest to Adam", resume="fixed", choices=("muon", "adam")
    )
    learning_rate: float = option(None, "the peak learning rate", resume="kept", within=(0,))
    lr_scheduler: str = option(None, "how the rate changes after warm-up", resume="kept", choices=LR_SCHEDULERS)
    lr_warmup_steps: int = option(None, "optimizer steps over which the rate rises", resume="kept", within=(0,))
    adam_beta1: float = option(0.9, "Adam's beta1", resume="kept", within=(0, 0.99999))
    adam_beta2: float = option(None, "Adam's beta2", resume="kept", within=(0, 0.9999999))
    adam_epsilon: float = option(1e-8, "Adam's epsilon", resume="kept", within=(1e-30,))
    adam_weight_decay: float = option(0.0, "decoupled weight decay", resume="kept", within=(0,))
    max_grad_norm: float = option(1.0, "clip the gradient to this norm; 0 for no clipping", resume="kept", within=(0,))
    use_ema: bool = option(True, "save a moving average of the weights", resume="kept")
    ema_max_decay: float = option(0.9999, "the average's largest decay", resume="kept", within=(0, 1))
    ema_inv_gamma: float | None = option(
        None, "with --ema_power, warm the average up as diffusers does", resume="kept", within=(1e-9,)
    )
    ema_power: float | None = option(None, "see --ema_inv_gamma", resume="kept", within=(0,))

    mixed_precision: str = option(
        "auto",
        "`auto` is bf16 where the hardware has it, and fp16 on older NVIDIA cards",
        resume="kept",
        choices=("auto", "no", "bf16", "fp16"),
        group="hardware",
    )
    gradient_checkpointing: bool = option(False, "recompute activations to save memory", resume="kept")
    compile: bool = option(
        False, "use torch.compile, which helps only networks that our kernels do not cover", resume="kept"
    )

    checkpointing_steps: int | None = option(
        None, "steps between checkpoints (default: one every 10 minutes)", resume="kept", within=(1,), group="records"
    )
    checkpoints_total_limit: int | None = option(
        None, "checkpoints to keep (default: all with --checkpointing_steps, otherwise 3)", resume="kept", within=(1,)
    )
    eval_batch_size: int = option(16, "pictures in a preview", resume="kept", within=(1, 1024))
    logging_steps: int = option(10, "steps for each line of log.jsonl", resume="kept", within=(1,))
    logger: str | None = option(None, "one of Accelerate's trackers, such as tensorboard or wandb", resume="kept")
    logging_dir: str | Path = option("logs", "the tracker's folder, inside --output_dir", resume="kept")
    tracker_project_name: str = option("ddpm-hf", "the tracker's project", resume="kept")
    run_name: str | None = option(
        None, "the run's name in wandb or MLflow, and its card's title until it is pushed", resume="kept"
    )

    push_to_hub: bool = option(False, "upload the model and its card at the end", group="publishing")
    license: str | None = option(None, "the model's licence for the card, such as mit", resume="kept")

    # What the run finds out for itself.
    processes: int = option(None, "", resume="kept")
    precision: str = option(None, "", resume="kept")  # fp32, bf16 or fp16
    network: str = option(None, "", resume="kept")  # a preset's name, "custom" or "pretrained"
    ema_exponent: int | None = option(None, "", resume="kept")  # see `ema_decay_at`
    has_default_length: bool = option(None, "", resume="kept")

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
        return " or ".join(f"{limit:,g} {unit}" for unit, limit in limits.items() if limit)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunConfig, DataConfig):
    """The flags of `ddpm-hf train`, under the same names. A field that is None is left to the run or its recipe."""

    command: ClassVar[str] = "train"

    random_flip: bool = option(
        None, "mirror pictures at random (default: only in the paper's recipe)", resume="kept", group="data"
    )

    augment: bool = option(
        None,
        "augment pictures and raise dropout once each has been seen often (default: in the fast recipe)",
        resume="kept",
    )

    class_conditional: bool = option(
        False, "learn the classes of the label column or the folder names", resume="fixed", group="conditioning"
    )
    label_dropout: float = option(
        0.1, "share of pictures shown without their class or condition, for guidance", resume="kept", within=(0, 1)
    )
    clusters: bool = option(
        None,
        "group the pictures by pretrained features and learn each group, which improves samples (default: with "
        "--latent, in the fast recipe)",
        resume="fixed",
    )
    dinov2_model: str | None = option(None, f"the network for that: a Hub id or a folder (default: {SMALL_DINO})")
    degraded_share: float = option(
        0.25, "share of an upscaler's conditions that get blur, noise and JPEG", resume="kept", within=(0, 1)
    )

    recipe: str = option(
        "fast", "`paper` is the paper's; `fast` learns sooner", resume="fixed", choices=("fast", "paper"), group="run"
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
    loss: str = option(
        None,
        "the loss; docs/training.md describes each",
        resume="kept",
        choices=("balanced", "simple", "bound", "hybrid"),
    )
    ddpm_num_steps: int | None = option(None, "T (default: 1000); the betas are scaled to it", within=(2, 100_000))
    ddpm_beta_schedule: str | None = option(
        None,
        "the noise schedule (default: linear)",
        choices=("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace"),
    )

    save_model_epochs: int | None = option(
        None, "also export, and push, every so many epochs", resume="kept", within=(1,), group="records"
    )
    save_images_epochs: int | None = option(
        None,
        "preview every so many epochs (default: as often as costs 2% of the run's time)",
        resume="kept",
        within=(1,),
    )
    ddpm_num_inference_steps: int | None = option(
        None, "sampling steps for a preview (default: 15)", resume="kept", within=(1,)
    )
    autoguidance: bool = option(
        None,
        "save an earlier state as a guide, which improves samples (default: in the fast recipe)",
        resume="kept",
    )
    tune: bool | None = option(
        None, "fit the fast sampler at the end (default: if that adds under 5% to the time)", resume="kept"
    )

    data_credit: str | None = option(None, "who made the pictures, for the card", resume="kept", group="publishing")

    has_own_loss: bool = option(None, "", resume="kept")  # a Python caller's, in place of `loss`
    has_default_dropout: bool = option(None, "", resume="kept")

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
    num_inference_steps: int = option(3, "the student's steps", resume="fixed", within=(1, 8), group="student")
    guidance_scale: float = option(
        1.0, "the teacher's guidance, which the student bakes in", resume="fixed", within=(0,)
    )
    autoguidance_scale: float = option(
        None,
        "the teacher's autoguidance, which it also bakes in; 1 is none (default: the teacher's own)",
        resume="fixed",
        within=(0,),
    )
    condition_image: str | Path | None = option(None, "for a paired teacher: a folder of conditions to practise on")
    cache_dir: str | Path | None = option_of(DataConfig, "cache_dir")
