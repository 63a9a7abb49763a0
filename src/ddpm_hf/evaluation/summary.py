"""A bare `evaluate`: is the model any good, in about a minute?"""

import math
from dataclasses import replace

from ..config.sampling import SMALL_DINO, EvaluationConfig
from ..pipeline.pipeline import DDPMPipeline

MOST_SAMPLES = 256
LEAST_SAMPLES = 16
REFERENCE_PICTURES = 384
SAMPLES_PER_BOUND_PICTURE = 4
# What two CPU cores take. The count follows from these and not from a clock, so that scores repeat.
SAMPLING_SECONDS = 25
USUAL_STEPS = 20
SECONDS_PER_PARAMETER_AND_PIXEL = USUAL_STEPS * 4e-13
SECONDS_PER_DECODED_PIXEL = 1e-5


def summary_config(config: EvaluationConfig, pipeline: DDPMPipeline | None, real_count: int) -> EvaluationConfig:
    """`config` with the summary's choices made. `pipeline` is None for a folder of samples."""
    names = [name for name in config.names if name != "bpd" or (pipeline and not pipeline.why_no_bound)]
    count = config.num_images or max(1, min(_affordable(pipeline), real_count // 2))
    return replace(config, metrics=",".join(names), num_images=count, dinov2_model=config.dinov2_model or SMALL_DINO)


def _affordable(pipeline: DDPMPipeline | None) -> int:
    if pipeline is None or pipeline.execution_device.type != "cpu":
        return MOST_SAMPLES
    seconds = SECONDS_PER_PARAMETER_AND_PIXEL * pipeline.unet.num_parameters() * math.prod(pipeline.sample_shape[1:])
    seconds *= (pipeline.student_steps or USUAL_STEPS) / USUAL_STEPS
    if pipeline.guide:
        seconds *= 2
    if pipeline.is_latent:
        seconds += SECONDS_PER_DECODED_PIXEL * math.prod(pipeline.picture_shape[1:])
    return max(LEAST_SAMPLES, min(MOST_SAMPLES, 2 ** round(math.log2(SAMPLING_SECONDS / seconds))))
