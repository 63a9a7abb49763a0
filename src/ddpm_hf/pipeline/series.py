"""The endless series of pictures that a seed stands for, drawn batch by batch. Every command samples through it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..config.options import SAMPLERS, SamplingOptions
from ..images import to_unit
from ..models.classes import label_rows
from ..runtime.seeds import Purpose, addressed_generator
from .chains import step_count
from .pipeline import DDPMPipeline

# Pixels in a batch that keeps the device busy.
CPU_BATCH_PIXELS = 2**16
DEVICE_BATCH_PIXELS = 2**18
MAX_BATCH = 256


def usual_batch_size(pipeline: DDPMPipeline) -> int:
    pixels = CPU_BATCH_PIXELS if pipeline.execution_device.type == "cpu" else DEVICE_BATCH_PIXELS
    return max(1, min(MAX_BATCH, pixels // math.prod(pipeline.sample_shape[1:]) // (4 if pipeline.is_latent else 1)))


@dataclass(frozen=True)
class Series:
    """Each picture has its own noise, whatever batch it falls in.

    Each class has noise of its own too, or picture i would show the same shapes in every class.
    """

    pipeline: DDPMPipeline
    options: SamplingOptions = field(default_factory=SamplingOptions)
    labels: Sequence[Any] = ()  # taken in turn: picture i has label i, modulo their number
    conditions: Any = None  # likewise in turn: (N, C, H, W) in [-1, 1], or a list of what the pipeline reads
    arguments: dict[str, Any] = field(default_factory=dict)  # any others of the pipeline's

    @property
    def steps(self) -> int:
        total = self.pipeline.num_train_timesteps
        usual = min(total, SAMPLERS[self.options.sampler].usual_steps or total)
        return step_count(self.pipeline, self.options.num_inference_steps or usual)

    @property
    def batch_size(self) -> int:
        return self.options.batch_size or usual_batch_size(self.pipeline)

    def batches(self, numbers: Sequence[int], output_type: str = "pil") -> Iterator[Any]:
        """The pictures with these numbers, as the pipeline returns them."""
        for start in range(0, len(numbers), self.batch_size):
            batch = [int(number) for number in numbers[start : start + self.batch_size]]
            yield self._draw(batch, output_type)

    def pictures(self, numbers: Sequence[int]) -> Tensor:
        """(len(numbers), C, H, W) in [-1, 1], on the host."""
        return torch.cat([batch.cpu() for batch in self.batches(numbers, "pt")]) * 2 - 1

    def samples(self, numbers: Sequence[int]) -> Tensor:
        """The same before any decoding, (len(numbers), *sample_shape)."""
        if not self.pipeline.is_latent:
            return self.pictures(numbers)
        return torch.cat([batch.cpu() for batch in self.batches(numbers, "latent")])

    def _draw(self, numbers: list[int], output_type: str) -> Any:
        options = self.options
        labels = [self.labels[number % len(self.labels)] for number in numbers] if self.labels else None
        rows = label_rows(self.pipeline.unet, labels, len(numbers)) if labels and self.pipeline.class_names else None
        if rows is None:
            generators = [addressed_generator(Purpose.SAMPLE, options.seed, number) for number in numbers]
        else:
            places = zip(numbers, rows.tolist())
            generators = [addressed_generator(Purpose.CLASS_SAMPLE, options.seed, *place) for place in places]
        return self.pipeline(
            len(numbers),
            generators,
            self.steps,
            output_type,
            sampler=options.sampler,
            precision=options.precision,
            class_labels=labels,
            guidance_scale=options.guidance_scale,
            autoguidance_scale=options.autoguidance_scale,
            condition_image=self._conditions_for(numbers),
            **self.arguments,
        )[0]

    def _conditions_for(self, numbers: list[int]) -> Any:
        if self.conditions is None:
            return None
        chosen = [self.conditions[number % len(self.conditions)] for number in numbers]
        return to_unit(torch.stack(chosen)) if isinstance(self.conditions, Tensor) else chosen
