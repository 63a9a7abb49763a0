"""From a caller's labels, paired pictures and guidance to what the network is told."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import InputError, check_range, flag
from ..images import Given, read_batch
from ..models.classes import label_rows, no_class
from ..models.conditioning import Conditioning
from ..models.pairing import resized
from ..runtime.devices import map_tensors, send

if TYPE_CHECKING:
    from .pipeline import DDPMPipeline


def read_conditions(pipe: "DDPMPipeline", given: Given | None) -> Tensor | None:
    """(B, C, H, W) in [0, 1] on the host, at the size of the model's conditions."""
    pairing = pipe.pairing
    if pairing is None and given is not None:
        raise InputError(f"{flag('condition_image')} was given, but this model was not trained on paired pictures")
    if pairing is None:
        return None
    if given is None:
        raise InputError(f"this model was trained on paired pictures, and needs {flag('condition_image')}")
    ranges = pairing.ranges or pipe.encoding.ranges
    return (read_batch(given, pairing.shape(pipe.picture_shape[1:]), ranges, "condition_image") + 1) / 2


def conditioning_for(
    pipe: "DDPMPipeline", count: int, class_labels: Any, condition_image: Given | None
) -> Conditioning:
    """For `count` pictures, on the execution device. One label or condition serves them all."""
    image = read_conditions(pipe, condition_image)
    if image is not None:
        if len(image) not in (1, count):
            raise InputError(f"got {len(image)} condition_image for {count} pictures")
        image = resized(image.float() * 2 - 1, pipe.picture_shape[1:]).expand(count, -1, -1, -1)
    conditioning = Conditioning(labels=label_rows(pipe.unet, class_labels, count), image=image)
    return map_tensors(lambda field: send(field, pipe.execution_device), conditioning)


def unguided(pipe: "DDPMPipeline", conditioning: Conditioning, has_labels: bool, scale: float) -> Conditioning | None:
    """What guidance leads away from: no class if classes were asked for, and otherwise no paired picture."""
    check_range("guidance_scale", scale, 0)
    if scale == 1:
        return None
    pipe.check_is_diffusion("be guided, beyond the guidance that distillation baked in")
    row, pairing = no_class(pipe.unet), pipe.pairing
    if has_labels and conditioning.labels is not None and row is not None:
        return conditioning._replace(labels=torch.full_like(conditioning.labels, row))
    if conditioning.image is not None and pairing and pairing.can_be_dropped:
        return conditioning._replace(image=torch.zeros_like(conditioning.image))
    raise InputError(
        f"{flag('guidance_scale')} needs {flag('class_labels')} or {flag('condition_image')}, and a model that was "
        f"trained with them and a {flag('label_dropout')} above 0"
    )
