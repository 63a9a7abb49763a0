"""What a network is told beside x_t and t. It travels as one value, whose fields each `Kind` fills in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..errors import InputError, check_range, flag
from ..runtime.devices import map_tensors


class Conditioning(NamedTuple):
    """One row for each picture in every field that is not None."""

    labels: Tensor | None = None  # (B,): rows of the class embedding
    augmentation: Tensor | None = None  # (B, PARAMETERS): how a training picture was transformed
    image: Tensor | None = None  # (B, C, H, W) in [-1, 1]: the picture that the target is paired with
    cluster: Tensor | None = None  # (B, clusters): one-hot, or zeros for none

    def take(self, rows: slice | Tensor) -> Self:
        """Return it for some of the pictures."""
        return map_tensors(lambda field: field[rows], self)

    def beside(self, x: Tensor) -> Tensor:
        """Return the network's input: x_t, and any paired picture as more channels."""
        return x if self.image is None else torch.cat([x, self.image], dim=1)

    def join(self, other: Self) -> Self:
        """Return it for these pictures, and then `other`'s."""
        pairs: Any = zip(self, other)
        return type(self)(*(None if ours is None else torch.cat([ours, theirs]) for ours, theirs in pairs))


UNCONDITIONAL = Conditioning()


class Kind(ABC):
    """One kind of conditioning, such as classes. It says what the network is told in training and in sampling."""

    field: ClassVar[str]  # the field of `Conditioning` that it fills
    argument: ClassVar[str]  # of the pipeline's call

    @abstractmethod
    def for_training(self, x0: Tensor, given: Any, is_dropped: Tensor) -> Tensor:
        """Return the field on the device of `x0`, from what the data gives. `is_dropped` is (B,), on the host."""

    @abstractmethod
    def for_sampling(self, given: Any, count: int, size: tuple[int, int], told: Conditioning) -> Tensor:
        """Return the field for `count` pictures of `size`, from a caller's argument and the earlier kinds' fields."""

    @abstractmethod
    def dropped(self, value: Tensor) -> Tensor | None:
        """Return what stands for no conditioning, or None if the network never trained with that."""


def for_training(
    kinds: Sequence[Kind], x0: Tensor, given: Conditioning, is_dropped: Mapping[str, Tensor] | None = None
) -> Conditioning:
    """Turn what the data gives for `x0` into what the network is told. `is_dropped` has a mask for each field."""
    values = {}
    for kind in kinds:
        mask = is_dropped[kind.field] if is_dropped else torch.zeros(len(x0), dtype=torch.bool)
        values[kind.field] = kind.for_training(x0, getattr(given, kind.field), mask)
    return Conditioning(augmentation=given.augmentation, **values)


def for_sampling(
    kinds: Sequence[Kind], arguments: Mapping[str, Any], count: int, size: tuple[int, int], guidance_scale: float
) -> tuple[Conditioning, Conditioning | None]:
    """Turn a caller's `arguments` into what the network is told, and into what guidance steers away from.

    Guidance drops the first kind that was asked for and can be dropped.
    """
    check_range("guidance_scale", guidance_scale, 0)

    def fill(dropping: Kind | None) -> Conditioning:
        told = Conditioning()
        for kind in kinds:
            value = kind.for_sampling(arguments[kind.argument], count, size, told)
            told = told._replace(**{kind.field: kind.dropped(value) if kind is dropping else value})
        return told

    conditioning = fill(None)
    if guidance_scale == 1:
        return conditioning, None
    for kind in kinds:
        if arguments[kind.argument] is not None and kind.dropped(getattr(conditioning, kind.field)) is not None:
            return conditioning, fill(kind)
    raise InputError(
        f"{flag('guidance_scale')} needs {flag('class_labels')} or {flag('condition_image')}, and a model that was "
        f"trained with them and a {flag('label_dropout')} above 0"
    )
