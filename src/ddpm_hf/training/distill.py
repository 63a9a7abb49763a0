"""`distill`: from a teacher to a student of a few steps."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from accelerate import Accelerator

from ..config.data import DataConfig
from ..config.training import DistillConfig
from ..data.cache import Pictures, prepare
from ..data.sources import open_source
from ..errors import InputError, flag
from ..hub.export import Origin
from ..images import to_unit
from ..images.reading import View
from ..models.classes import ClassIndex
from ..models.execution import fingerprint
from ..models.info import StudentInfo, Training, update_info
from ..models.verdict import record_verdict, uncleared_sources, verdict_of
from ..pipeline.loading import load_pipeline, load_resolved, resolve_model
from ..pipeline.pipeline import DDPMPipeline, default_scale
from .callbacks import TrainCallback
from .distillation import DistillationTask
from .recipes import distillation_recipe
from .run import Run, TrainResult, open_run, run_id
from .student import new_student, teacher_levels
from .trainer import Trainer

logger = logging.getLogger(__name__)


def distill(
    model: str | os.PathLike,
    config: DistillConfig | None = None,
    callbacks: Sequence[TrainCallback] | None = None,
    accelerator: Accelerator | None = None,
) -> TrainResult:
    """Train a student that makes a model's pictures in a few steps, and export it to `config.output_dir`.

    It needs no training data. Under `accelerate launch`, call it in every process.

    Args:
        model: The teacher: anything that `load_pipeline` opens.
        config: The student's steps, and the settings of the run.
        callbacks: `TrainCallback`s, which watch the run.
        accelerator: Your own `Accelerator`, as in `train`.

    Returns:
        A `TrainResult`.
    """
    location = resolve_model(model)
    with open_run(config or DistillConfig(), accelerator, location) as run:
        teacher = load_resolved(location, run.config.cache_dir, "cpu", run.config.allow_pickle)
        teacher.check_is_diffusion("teach another student")
        teacher.unet.float()
        conditions = _read_conditions(run.config, teacher)
        recipe = distillation_recipe(run.config, teacher, run.processes.device)
        run.apply_recipe(recipe | {"network": "pretrained", "autoguidance_scale": default_scale(teacher)})
        identity = _check_lesson(run, teacher, conditions)
        levels = teacher_levels(teacher.diffusion, run.config.num_inference_steps)
        student = load_pipeline(run.checkpoint, device="cpu") if run.checkpoint else new_student(teacher, levels)
        if not run.resumed:
            _record_origin(run.config, student, teacher, Origin.of(location, run.config.cache_dir), identity)
        if run.has_steps_left:
            run.record_settings(student)
            _announce(run.config, student, levels)
        task = DistillationTask(student, run, teacher, levels, conditions, identity)
        return Trainer(run, task, callbacks or ()).train()


def _read_conditions(config: DistillConfig, teacher: DDPMPipeline) -> Pictures | None:
    pairing = teacher.pairing
    if pairing and not config.condition_image:
        raise InputError(f"a paired teacher needs a folder of conditions, as {flag('condition_image')}")
    if config.condition_image and not pairing:
        raise InputError(f"{flag('condition_image')} needs a paired teacher")
    if pairing is None:
        return None
    data = DataConfig(dataset_name=config.condition_image, cache_dir=config.cache_dir)
    channels, *size = pairing.shape(teacher.picture_shape[1:])
    source = replace(open_source(data), view=View(window=pairing.window and max(size), map=pairing.map))
    return prepare(source, data, (size[0], size[1]), channels, pairing.ranges)


def _check_lesson(run: Run[DistillConfig], teacher: DDPMPipeline, conditions: Pictures | None) -> dict[str, Any]:
    """Return what the student learns from. Refuses guidance that the teacher lacks, and another teacher on a resume."""
    config = run.config
    image = to_unit(conditions.batch(np.arange(1))) if conditions else None
    label = ClassIndex(0) if teacher.class_names else None
    teacher.denoiser(1, "fp32", label, config.guidance_scale, image, config.autoguidance_scale)
    identity = {"teacher": fingerprint(teacher.unet), "conditions": conditions.digest if conditions else None}
    for name, value in identity.items():
        if run.resumed and value != run.resumed["data"][name]:
            raise InputError(f"cannot resume: the {name} of this run must be the same as before")
    flags = ("num_inference_steps", "guidance_scale", "autoguidance_scale")
    return identity | {name: getattr(config, name) for name in flags}


def _record_origin(
    config: DistillConfig, student: DDPMPipeline, teacher: DDPMPipeline, origin: Origin, identity: dict[str, Any]
) -> None:
    """Start the student's history, with its teacher's licence, credit and verdict on copies."""
    taught, verdict = teacher.info.history, verdict_of(teacher)
    training = Training(
        run=run_id(identity, config.seed, config.optimizer, config.learning_rate),
        recipe="distillation",
        loss="trajectory and distribution-matching",
        dataset_id=taught.dataset_id,
        pictures=taught.pictures,
        credit=taught.credit,
        sources=taught.sources if verdict else uncleared_sources(teacher),
        **origin.metadata_for_derived_model(taught),
    )
    update_info(student.unet, training=training, student=StudentInfo(config.num_inference_steps, config.guidance_scale))
    if verdict:
        record_verdict(student, replace(verdict, is_inherited=True))


def _announce(config: DistillConfig, student: DDPMPipeline, levels: list[int]) -> None:
    logger.info(
        f"Distilling {student.unet.num_parameters():,} parameters to {len(levels)} steps, at the teacher's "
        f"timesteps {levels}: {config.optimizer} at {config.learning_rate:g}, batch "
        f"{config.pictures_per_step}, for {config.describe_length()}"
    )
