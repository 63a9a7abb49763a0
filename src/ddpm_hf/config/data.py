"""Where the pictures are, and how to read them."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError, check_range, flag
from .options import MAX_BANDS, Options, kept, option

MAX_RESOLUTION = 2048


@dataclass(frozen=True, kw_only=True)
class DataConfig(Options):
    """Where the pictures are and how to read them: the data flags of the commands, under the same names."""

    train_data_dir: str | Path | None = option(None, "a folder of pictures, searched to any depth", group="data")
    dataset_name: str | Path | None = option(None, "a Hub dataset id, or a local folder, archive, table or array")
    data_files: str | None = kept(None, "read only the files that match this pattern, such as '**/*.png'")
    dataset_config_name: str | None = kept(None, "the dataset's configuration, if it has several")
    split: str | None = kept(None, "the split to read (default: train, or the only one)")
    image_column: str | None = kept(None, "the column of pictures, if there are several")
    label_column: str | None = kept(None, "the column of classes, if there are several")
    condition_dir: str | Path | None = option(None, "a folder with each picture's condition, under a like name")
    condition_column: str | None = kept(None, "the column with each picture's condition")
    condition_from: str | None = kept(
        None,
        "make each picture's condition from the picture itself, or take that half of it",
        choices=("downscale2", "downscale4", "grey", "left", "right"),
    )
    resolution: str | int | tuple[int, int] | None = option(
        None, "SIDE or HEIGHTxWIDTH (default: the pictures' own size up to 256, otherwise 64, or 128 on latents)"
    )
    channels: int | None = option(
        None,
        "1 is grey, 3 colour and 4 keeps alpha; or the number of bands of arrays and TIFFs (default: the data's own)",
        within=(1, MAX_BANDS),
    )
    center_crop: bool = kept(True, "crop about the centre; otherwise at random, each time a picture is used")
    value_range: str | tuple[float, float] | None = kept(
        None, "LOW,HIGH: the stored values that are black and white (default: the files' own)"
    )
    preserve_input_precision: bool = kept(False, "keep 16 bits of deep pictures, and write samples as deep")
    skip_damaged: bool = kept(False, "leave out pictures that cannot be read, instead of stopping")
    cache_dir: str | Path | None = option(None, "for downloads and decoded pictures (default: HF_HOME)")
    dataloader_num_workers: int = kept(0, "threads that decode pictures; 0 picks for you", within=(0, 256))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_one_of("name the data", "train_data_dir", "dataset_name")
        self.check_one_of("name the conditions", "condition_dir", "condition_column", "condition_from")
        self.given_range  # noqa: B018
        for side in self.size or ():
            check_range(flag("resolution"), side, 1, MAX_RESOLUTION, whole=True)

    @property
    def pairing_kind(self) -> str | None:
        """The `Pairing.kind` that the flags ask for."""
        return "given" if self.condition_dir or self.condition_column else self.condition_from

    @property
    def size(self) -> tuple[int, int] | None:
        """`resolution` as (height, width)."""
        if self.resolution is None or isinstance(self.resolution, tuple):
            return self.resolution
        match = re.fullmatch(r"(\d+)(?:[x,](\d+))?", str(self.resolution).lower())
        if not match:
            raise InputError(f"{flag('resolution')} must look like 64 or 48x64; got {self.resolution!r}")
        return int(match[1]), int(match[2] or match[1])

    @property
    def given_range(self) -> tuple[float, float] | None:
        """`value_range` as (low, high)."""
        if self.value_range is None:
            return None
        parts = re.split(r",|:|\.\.", self.value_range) if isinstance(self.value_range, str) else self.value_range
        with suppress(ValueError, TypeError):
            low, high = map(float, parts)
            if -math.inf < low < high < math.inf:
                return low, high
        raise InputError(f"{flag('value_range')} must look like 0,4095, lower value first; got {self.value_range!r}")
