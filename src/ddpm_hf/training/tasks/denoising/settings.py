"""The settings of a run that learns from pictures."""

from dataclasses import dataclass

from ...settings import RunSettings


@dataclass(frozen=True, kw_only=True)
class DenoisingSettings(RunSettings):
    """`TrainConfig`'s other fields of the same names, and last what the run found out for itself."""

    dataset_config_name: str | None
    split: str | None
    image_column: str | None
    label_column: str | None
    center_crop: bool
    value_range: str | tuple[float, float] | None
    preserve_input_precision: bool
    skip_damaged: bool
    dataloader_num_workers: int
    random_flip: bool
    augment: bool
    class_conditional: bool
    label_dropout: float
    condition_column: str | None
    condition_from: str | None

    recipe: str
    loss: str
    ddpm_num_inference_steps: int | None
    autoguidance: bool
    tune: bool | None
    data_credit: str | None

    has_own_loss: bool  # a Python caller's, in place of `loss`
    has_default_length: bool
    has_default_dropout: bool | None
