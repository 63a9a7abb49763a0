"""What to score, and how."""

from dataclasses import dataclass
from pathlib import Path

from ..choices import PICKLE_HELP, PRECISIONS, SAMPLERS, STEPS_HELP
from ..data.config import DataConfig
from ..errors import check_choice
from ..options import option

INCEPTION_METRICS = ("fid", "is", "kid")
DINO_METRICS = ("fd_dinov2", "kid_dinov2", "precision", "recall", "nearest")
METRICS = ("bpd", *INCEPTION_METRICS, *DINO_METRICS)
PUBLISHED_DINO = "facebook/dinov2-large"


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(DataConfig):
    metrics: str = option("bpd", f"separated by commas: {', '.join(METRICS)}", group="scores")
    num_images: int | None = option(
        None, "samples to draw (default: 1000, or all of a folder), and pictures for bpd (default: 64)", within=(1,)
    )
    num_real_images: int = option(50_000, "the most real pictures to compare with", within=(2,))
    exact: bool = option(False, "bpd: sum over every timestep instead of estimating")
    dinov2_model: str = option(PUBLISHED_DINO, "the DINOv2 network, a Hub id or a folder")
    inception_weights: str | Path | None = option(None, "a local file in place of the download")
    allow_pickle: bool = option(False, PICKLE_HELP)
    output_dir: str | Path = option(".", "where `nearest` writes nearest.png")

    sampler: str = option("fast", "how samples are drawn", choices=SAMPLERS, group="sampling")
    num_inference_steps: int | None = option(None, STEPS_HELP, within=(1,))
    guidance_scale: float = option(1.0, "for a class-conditional model", within=(0,))
    precision: str = option("auto", "of the networks", choices=PRECISIONS)
    batch_size: int | None = option(None, "default: by the picture size and the hardware", within=(1,))
    seed: int = option(0, "fixes every draw", within=(0,))

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.names:
            check_choice("each of --metrics", name, METRICS)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name.strip().lower() for name in self.metrics.split(",")))
