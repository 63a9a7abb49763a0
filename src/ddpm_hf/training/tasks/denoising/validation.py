"""The loss on held-out pictures."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from ....models.conditioning import Conditioning
from ....models.pairing import resized
from ....objectives import error_ratio, output_error
from ....pipeline.pipeline import DDPMPipeline
from ....pipeline.series import usual_batch_size
from ....runtime.seeds import Purpose, addressed_generator

if TYPE_CHECKING:
    from .task import DenoisingTask

# Few pictures are each noised several times, until there are about this many draws; fewer for large pictures.
DRAWS = 256
MAX_VALUES = 2**22


def held_out_loss(task: "DenoisingTask", pipeline: DDPMPipeline) -> float:
    """L_simple, whatever the network predicts, always at the same evenly spread timesteps and the same noise."""
    pictures, diffusion = task.data.held_out, pipeline.diffusion
    draws = min(DRAWS, MAX_VALUES // int(np.prod(pipeline.sample_shape)))
    indices = np.tile(task.data.held_out_indices, max(1, draws // len(task.data.held_out_indices)))
    generator = addressed_generator(Purpose.HELD_OUT, 0)
    quantiles = (torch.randperm(len(indices), generator=generator) + 0.5) / len(indices)
    timesteps = (quantiles * len(diffusion)).long()
    network = pipeline.network()
    errors = []
    size = usual_batch_size(pipeline)
    for start in range(0, len(indices), size):
        chosen, t = indices[start : start + size], timesteps[start : start + size]
        x0 = task.data.held_out_samples(chosen).to(task.device)
        noise = torch.stack([torch.randn(x0.shape[1:], generator=generator) for _ in chosen]).to(task.device)
        conditioning = Conditioning(task.batches.embedding_rows(torch.from_numpy(pictures.labels[chosen])))
        if task.pairing:
            image = resized(task.data.conditions_of(task.pairing, chosen, held_out=True), x0.shape[2:])
            conditioning = conditioning._replace(image=image.to(task.device))
        output = network(diffusion.q_sample(x0, t, noise), t, conditioning)
        errors.append(output_error(diffusion, output, x0, noise, t).cpu() * error_ratio(diffusion, t, "epsilon"))
    return float(torch.cat(errors).mean())
