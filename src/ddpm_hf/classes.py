"""The classes of a conditional model."""

from numbers import Integral
from typing import Any

import torch
from diffusers import UNet2DModel
from torch import Tensor

from .errors import InputError
from .notes import read_note, write_note

MAX_LISTED = 50


def class_names(unet: UNet2DModel) -> list[str]:
    """Empty for an unconditional model; numbers for a conditional one that was saved without names."""
    return read_note(unet, "class_names") or [str(row) for row in range(unet.config.num_class_embeds or 0)]


def no_class(unet: UNet2DModel) -> int | None:
    """The embedding row that label dropout trains; only our own models are known to have one."""
    names = read_note(unet, "class_names")
    return len(names) if names else None


def with_classes(unet: UNet2DModel, names: list[str]) -> UNet2DModel:
    """A copy for these classes. Those that it knows keep their embedding; the rest start as "no class"."""
    weights, known, unlabelled = unet.state_dict(), class_names(unet), no_class(unet)
    copy = UNet2DModel.from_config(unet.config, num_class_embeds=len(names) + 1)
    table = torch.zeros_like(copy.class_embedding.weight)
    if known:
        old = weights["class_embedding.weight"]
        table[:] = old.mean(0) if unlabelled is None else old[unlabelled]
        for row, name in enumerate(names):
            if name in known:
                table[row] = old[known.index(name)]
    copy.load_state_dict(weights | {"class_embedding.weight": table})
    write_note(copy, "class_names", list(names))
    return copy


def as_list(labels: Any) -> list[Any]:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    return list(labels) if isinstance(labels, list | tuple | range) else [labels]


def label_rows(unet: UNet2DModel, labels: Any, count: int) -> Tensor | None:
    """Embedding rows for `count` pictures from names, numbers or None; one label serves them all."""
    names, unlabelled = class_names(unet), no_class(unet)
    if not names:
        if labels is not None:
            raise InputError("class_labels were given, but this model has no classes")
        return None

    def row(label: Any) -> int:
        if label is None and unlabelled is not None:
            return unlabelled
        if isinstance(label, str) and label in names:
            return names.index(label)
        number = int(label) if isinstance(label, str) and label.isdecimal() else label
        if isinstance(number, Integral) and 0 <= int(number) < len(names):
            return int(number)
        listed = ", ".join(names[:MAX_LISTED]) + (", ..." if len(names) > MAX_LISTED else "")
        problem = "this model needs class_labels" if label is None else f"unknown class {label!r}"
        raise InputError(f"{problem}; give a number from 0 to {len(names) - 1} or one of: {listed}")

    rows = [row(label) for label in as_list(labels)]
    if len(rows) not in (1, count):
        raise InputError(f"got {len(rows)} class_labels for {count} pictures")
    return torch.tensor(rows).expand(count)
