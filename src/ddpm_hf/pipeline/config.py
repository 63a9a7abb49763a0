"""What `sample` draws, and where to."""

from dataclasses import dataclass
from pathlib import Path

from ..runtime.options import ModelOptions, SamplingOptions, option


@dataclass(frozen=True, kw_only=True)
class SampleConfig(ModelOptions, SamplingOptions):
    """The flags of `ddpm-hf sample`, under the same names."""

    num_images: int | None = option(
        None, "how many pictures to draw (default: 16, or one for each condition)", within=(1,), group="pictures"
    )
    output_dir: str | Path = option("samples", "the folder for the pictures")
    overwrite_output_dir: bool = option(False, "replace earlier pictures there")
    class_labels: list[str] | None = option(None, "class names or numbers, taken in turn")
    condition_image: str | Path | None = option(None, "for a paired model: a picture, or a folder of them")
    image: str | Path | None = option(None, "a picture to start from", group="editing")
    strength: float | None = option(None, "0 keeps the picture and 1 ignores it (default: 0.5, or 1 with a mask)")
    mask_image: str | Path | None = option(None, "white where the picture is to be repainted")
    resamples: int = option(4, "how often inpainting walks each stretch of the chain", within=(1,))
