"""The classes of a conditional model."""

from collections import defaultdict
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from diffusers import UNet2DModel
from torch import Tensor

from ..errors import InputError
from ..runtime.devices import send
from ..runtime.names import same_spelling
from .conditioning import Conditioning, Kind
from .info import ModelInfo, update_info

MAX_LISTED = 50


class ClassIndex(int):
    """A class by its place in the embedding, whatever the classes are named."""


class Classes(Kind):
    """Conditioning on a class, through the network's own class embedding."""

    field = "labels"
    argument = "class_labels"

    def __init__(self, unet: UNet2DModel) -> None:
        self.unet = unet
        self.spare_row = spare_row(unet)

    def for_training(self, x0: Tensor, given: Tensor, is_dropped: Tensor) -> Tensor:
        """Return embedding rows for the data's labels, in which -1 means none."""
        return send(given.masked_fill(is_dropped | (given < 0), self.spare_row or 0), x0.device)

    def for_sampling(self, given: Any, count: int, size: tuple[int, int], told: Conditioning) -> Tensor:
        return label_rows(self.unet, given, count)

    def dropped(self, value: Tensor) -> Tensor | None:
        row = no_class(self.unet)
        return None if row is None else torch.full_like(value, row)


def class_names(unet: UNet2DModel) -> list[str]:
    """Return the classes' names: none for an unconditional model, and numbers if it was saved without names."""
    rows = unet.config.num_class_embeds or 0
    return [str(name) for name in (rows and ModelInfo.of(unet).class_names) or range(rows)]


def spare_row(unet: UNet2DModel) -> int | None:
    """Return the row after the classes, which only our own models are known to have."""
    names = unet.config.num_class_embeds and ModelInfo.of(unet).class_names
    return len(names) if names else None


def no_class(unet: UNet2DModel) -> int | None:
    """Return the spare row, if label dropout has trained it to mean "no class"."""
    row, is_trained = spare_row(unet), ModelInfo.of(unet).no_class_trained
    if row is not None and is_trained is None and not unet.class_embedding.weight.is_meta:
        # Earlier releases did not record it, but rows start at zero.
        table = unet.class_embedding.weight
        is_trained = bool(table[row].any() or not table.any())
    return None if is_trained is False else row


def every_class(unet: UNet2DModel) -> list[ClassIndex]:
    return [ClassIndex(row) for row in range(len(class_names(unet)))]


def _unlabelled_embedding(unet: UNet2DModel) -> Tensor:
    table, row = unet.class_embedding.weight.detach(), no_class(unet)
    return table[: len(class_names(unet))].mean(0) if row is None else table[row]


def with_classes(unet: UNet2DModel, names: list[str]) -> UNet2DModel:
    """Return a copy for these classes. Those that it knows keep their embedding; the rest start as "no class"."""
    known = [same_spelling(name) for name in class_names(unet)]
    copy = UNet2DModel.from_config(unet.config, num_class_embeds=len(names) + 1)
    table = torch.zeros_like(copy.class_embedding.weight)
    if known:
        table[:] = _unlabelled_embedding(unet)
        for row, name in enumerate(map(same_spelling, names)):
            if name in known:
                table[row] = unet.class_embedding.weight.detach()[known.index(name)]
    copy.load_state_dict(unet.state_dict() | {"class_embedding.weight": table})
    update_info(copy, class_names=list(names))
    return copy


def without_classes(unet: UNet2DModel) -> UNet2DModel:
    """Return an unconditional copy. The embedding of "no class" joins the bias of the time embedding."""
    weights = {name: value for name, value in unet.state_dict().items() if name != "class_embedding.weight"}
    weights["time_embedding.linear_2.bias"] = weights["time_embedding.linear_2.bias"] + _unlabelled_embedding(unet)
    copy = UNet2DModel.from_config(unet.config, num_class_embeds=None)
    copy.load_state_dict(weights)
    update_info(copy, class_names=None, no_class_trained=None)
    return copy


def as_list(labels: Any) -> list[Any]:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    return list(labels) if isinstance(labels, list | tuple | range) else [labels]


def has_positions(names: list[str]) -> bool:
    """Tell whether a number may count the classes from 0. It may not if a class is named by another number."""
    return all(int(name) == row for row, name in enumerate(names) if name.isdecimal())


def find_classes(names: list[str], labels: Sequence[Any]) -> list[ClassIndex]:
    """Find the class of each name or number. 1 and "1" are the same: first a name, and otherwise a position."""
    if labels and not names:
        raise InputError("class_labels were given, but this model has no classes")
    by_name, by_number = defaultdict(list), defaultdict(list)
    for row, name in enumerate(names):
        by_name[same_spelling(name)].append(row)
        if name.isdecimal():
            by_number[int(name)].append(row)
    if has_positions(names):
        by_number |= {row: [row] for row in range(len(names)) if row not in by_number}

    def find(label: Any) -> ClassIndex:
        if isinstance(label, ClassIndex):
            return label
        text = same_spelling(str(int(label) if isinstance(label, Integral) else label))
        rows = by_name.get(text) or (by_number.get(int(text)) if text.isdecimal() else None)
        if not rows:
            raise InputError(f"unknown class {label!r}; {_choices(names)}")
        if len(rows) > 1:
            raise InputError(f"the class {label!r} is ambiguous: it names the classes at {', '.join(map(str, rows))}")
        return ClassIndex(rows[0])

    return [find(label) for label in labels]


def _choices(names: list[str]) -> str:
    listed = ", ".join(names[:MAX_LISTED]) + (", ..." if len(names) > MAX_LISTED else "")
    if has_positions(names):
        return f"give a number from 0 to {len(names) - 1} or one of: {listed}"
    return f"these classes are named by numbers, so give one of the names: {listed}"


def label_rows(unet: UNet2DModel, labels: Any, count: int) -> Tensor:
    """Return a conditional model's embedding rows for `count` pictures. One name, number or None serves them all."""
    names, labels = class_names(unet), as_list(labels)
    found = iter(find_classes(names, [label for label in labels if label is not None]))
    unlabelled = no_class(unet) if None in labels else None
    if None in labels and unlabelled is None:
        raise InputError(f"this model needs class_labels, since it never trained without one; {_choices(names)}")
    rows = [unlabelled if label is None else next(found) for label in labels]
    if len(rows) not in (1, count):
        raise InputError(f"got {len(rows)} class_labels for {count} pictures")
    return torch.tensor(rows).expand(count)
