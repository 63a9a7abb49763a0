"""The flags of the commands that use a trained model: `sample` and `evaluate`."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import check_choice, flag
from .data import DataConfig
from .options import ModelOptions, SamplingOptions, option


@dataclass(frozen=True, kw_only=True)
class SampleConfig(ModelOptions, SamplingOptions):
    """The flags of `ddpm-hf sample`, under the same names."""

    num_images: int | None = option(
        None, "how many pictures to draw (default: 16, or one for each condition)", within=(1,), group="pictures"
    )
    output_dir: str | Path = option("samples", "the folder for the pictures")
    overwrite_output_dir: bool = option(False, "replace earlier pictures there")
    class_labels: list[str] | None = option(None, "class names or numbers, taken in turn, or `all`")
    condition_image: str | Path | None = option(None, "for a paired model: a picture, or a folder of them")
    own_size: bool = option(True, "give each result its input's size; otherwise inputs are cropped to the model's")
    image: str | Path | None = option(None, "a picture to start from", group="editing")
    strength: float | None = option(None, "0 keeps the picture and 1 ignores it (default: 0.5, or 1 with a mask)")
    mask_image: str | Path | None = option(None, "white where the picture is to be repainted")
    resamples: int = option(4, "how often inpainting walks each stretch of the chain", within=(1,))


INCEPTION_METRICS = ("fid", "is", "kid")
DINO_METRICS = ("fd_dinov2", "kid_dinov2", "precision", "recall", "nearest", "class_accuracy")
PAIRED_METRICS = ("psnr", "ssim")
METRICS = ("bpd", "copies", *PAIRED_METRICS, *INCEPTION_METRICS, *DINO_METRICS)
SUMMARY = ("bpd", "fd_dinov2", "class_accuracy", "copies")
SHARES = ("copies", "class_accuracy")
HIGHER_IS_BETTER = (*PAIRED_METRICS, "is", "precision", "recall", "nearest", "class_accuracy")
SMALL_DINO = "facebook/dinov2-small"
PUBLISHED_DINO = "facebook/dinov2-large"


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(ModelOptions, SamplingOptions, DataConfig):
    """The flags of `ddpm-hf evaluate`, under the same names."""

    metrics: str | None = option(
        None, f"any of {', '.join(METRICS)}, with commas (default: a summary, in a minute or two)", group="scores"
    )
    num_images: int | None = option(
        None, "samples to draw (default: 1000, or all of a folder), and pictures for bpd (default: 64)", within=(1,)
    )
    num_real_images: int = option(
        50_000, "the most real pictures for a distance; copies are sought in all", within=(2,)
    )
    exact: bool = option(False, "bpd: sum over every timestep instead of estimating")
    dinov2_model: str | None = option(
        None, f"a Hub id or a folder (default: {PUBLISHED_DINO}, or the small one for a summary)"
    )
    inception_weights: str | Path | None = option(None, "a local file in place of the download")
    output_dir: str | Path = option(".", "where `nearest` writes nearest.png")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.names:
            check_choice(f"each of {flag('metrics')}", name, METRICS)

    @property
    def names(self) -> list[str]:
        if self.metrics is None:
            return list(SUMMARY)
        return list(dict.fromkeys(name.strip().lower() for name in self.metrics.split(",")))
