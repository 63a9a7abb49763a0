"""What we save with a model beyond diffusers' own settings.

It sits in a config under one private key, which stock diffusers carries along without a warning.
"""

from typing import Any

KEY = "_ddpm_hf"
LOCAL_MODEL = "a local model"


def read_note(owner: Any, name: str) -> Any:
    return owner.config.get(KEY, {}).get(name)


def write_note(owner: Any, name: str, value: Any) -> None:
    """A value of None removes the note."""
    notes = {**owner.config.get(KEY, {}), name: value}
    owner.register_to_config(**{KEY: {key: note for key, note in notes.items() if note is not None}})


def drop_local_names(unet: Any) -> None:
    """Earlier releases recorded the names of local folders, which may hold a person's."""
    training = dict(read_note(unet, "training") or {})
    if not training.get("dataset_id"):
        training.pop("data", None)
    if training.get("base_model") and not training.get("base_model_id"):
        training["base_model"] = LOCAL_MODEL
    if training:
        write_note(unet, "training", training)
