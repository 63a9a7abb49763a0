"""What we save with a model beyond diffusers' own settings.

It sits in a config under one private key, which stock diffusers carries along without a warning.
"""

from typing import Any

KEY = "_ddpm_hf"


def read_note(owner: Any, name: str) -> Any:
    return owner.config.get(KEY, {}).get(name)


def write_note(owner: Any, name: str, value: Any) -> None:
    """A value of None removes the note."""
    notes = {**owner.config.get(KEY, {}), name: value}
    owner.register_to_config(**{KEY: {key: note for key, note in notes.items() if note is not None}})
