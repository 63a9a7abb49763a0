"""`distill`: from a teacher, and perhaps a checkpoint, to a task that has passed every check."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ....data.cache import Pictures, prepare
from ....data.config import DataConfig
from ....data.sources import open_source
from ....errors import InputError, flag
from ....hub.origin import Origin
from ....models.classes import ClassIndex
from ....models.execution import fingerprint
from ....models.notes import read_note, write_note
from ....models.verdict import record_sources, record_verdict, sources_of, uncleared_sources, verdict_of
from ....pipeline.guidance import usual_scale
from ....pipeline.loading import load_pipeline, load_resolved, resolve_model
from ....pipeline.pipeline import DDPMPipeline
from ... import facts
from ...callbacks.base import TrainCallback
from ...config import DistillConfig
from ...recipes import distillation_recipe
from ...run import Start, TrainResult, run_task
from ...settings import decide, describe_length, settle_resumed
from .student import new_student, teacher_levels
from .task import DistillationTask, DistillSettings

logger = logging.getLogger(__name__)

INHERITED_FACTS = ("data", "dataset_id", "pictures", "credit")


def distill(
    model: str | os.PathLike, config: DistillConfig | None = None, callbacks: Sequence[TrainCallback] | None = None
) -> TrainResult:
    """Train a student that makes a model's pictures in a few steps, and export it to `config.output_dir`.

    It needs no training data. Under `accelerate launch`, call it in every process.

    Args:
        model: The teacher: anything that `load_pipeline` opens.
        config: The student's steps, and the settings of the run.
        callbacks: `TrainCallback`s, which run after ours.

    Returns:
        A `TrainResult`.
    """
    location = resolve_model(model)
    return run_task(config or DistillConfig(), DistillSettings, partial(_set_up, location), location, callbacks or ())


def _set_up(location: str, start: Start[DistillConfig]) -> DistillationTask:
    config, earlier, device = start.config, start.earlier, start.processes.device
    teacher = load_resolved(location, config.cache_dir, "cpu", config.allow_pickle)
    teacher.check_is_diffusion("teach another student")
    teacher.unet.float()
    conditions = _read_conditions(config, teacher)
    if config.autoguidance_scale is None:
        config = replace(config, autoguidance_scale=usual_scale(teacher))
    _check_guidance(teacher, config, conditions)
    identity = {
        "teacher": fingerprint(teacher.unet),
        "conditions": conditions.digest if conditions else None,
        "num_inference_steps": config.num_inference_steps,
        "guidance_scale": config.guidance_scale,
        "autoguidance_scale": config.autoguidance_scale,
    }
    if earlier:
        _check_same_lesson(identity, config, earlier)
    levels = teacher_levels(teacher.diffusion, config.num_inference_steps or 1)
    student = load_pipeline(start.checkpoint, device="cpu") if start.checkpoint else new_student(teacher, levels)

    recipe = distillation_recipe(config, teacher.unet.config.block_out_channels[0], teacher.sample_shape, device)
    settings = decide(DistillSettings, config, start.processes, recipe | {"network": "pretrained"})
    if earlier:
        settings = settle_resumed(settings, earlier)
    else:
        _record_start(student, Origin.of(location, config.cache_dir), identity, settings)
        _inherit_verdict(student, teacher)
    if not earlier or settings.progress(earlier["step"], earlier["seconds"]) < 1:
        facts.record_settings(student, settings, device)
        logger.info(
            f"Distilling {student.unet.num_parameters():,} parameters to {len(levels)} steps, at the teacher's "
            f"timesteps {levels}: {settings.optimizer} at {settings.learning_rate:g}, batch "
            f"{settings.pictures_per_step}, for {describe_length(settings)}"
        )
    return DistillationTask(student, settings, device, teacher, levels, conditions, identity)


def _read_conditions(config: DistillConfig, teacher: DDPMPipeline) -> Pictures | None:
    pairing = teacher.pairing
    if bool(pairing) != bool(config.condition_image):
        name = flag("condition_image")
        raise InputError(
            f"a paired teacher needs a folder of conditions, as {name}" if pairing else f"{name} needs a paired teacher"
        )
    if pairing is None:
        return None
    data = DataConfig(dataset_name=config.condition_image, cache_dir=config.cache_dir)
    channels, *size = pairing.shape(teacher.picture_shape[1:])
    return prepare(open_source(data), data, (size[0], size[1]), channels, pairing.ranges)


def _check_guidance(teacher: DDPMPipeline, config: DistillConfig, conditions: Pictures | None) -> None:
    """Raises unless the teacher can be guided as asked."""
    image = (conditions.batch(np.arange(1)) + 1) / 2 if conditions else None
    label = ClassIndex(0) if teacher.class_names else None
    scale, autoguidance = (1.0 if it is None else it for it in (config.guidance_scale, config.autoguidance_scale))
    teacher.denoiser(1, "fp32", label, scale, image, autoguidance)


def _check_same_lesson(identity: dict[str, Any], config: DistillConfig, earlier: dict[str, Any]) -> None:
    before = earlier["data"]
    if "teacher" not in before:
        raise InputError(f"cannot resume: the checkpoint is not of a distillation; choose another {flag('output_dir')}")
    for name in ("teacher", "conditions"):
        if identity[name] != before[name]:
            raise InputError(f"cannot resume: the {name} of this run must be the same as before")
    before = {"autoguidance_scale": 1.0} | before | {"optimizer": earlier["settings"]["optimizer"]}
    for name in ("num_inference_steps", "guidance_scale", "autoguidance_scale", "optimizer"):
        if getattr(config, name) != before[name]:
            raise InputError(
                f"cannot resume: {flag(name)} is {getattr(config, name)}, but the checkpoint has {before[name]}"
            )


def _inherit_verdict(student: DDPMPipeline, teacher: DDPMPipeline) -> None:
    verdict = verdict_of(teacher.unet, teacher.guide)
    record_sources(student.unet, sources_of(teacher.unet) if verdict else uncleared_sources(teacher.unet, verdict))
    if verdict:
        record_verdict(student.unet, None, verdict | {"is_inherited": True})


def _record_start(student: DDPMPipeline, origin: Origin, identity: dict[str, Any], settings: DistillSettings) -> None:
    """The student keeps its teacher's licence and credit."""
    taught = read_note(student.unet, "training") or {}
    write_note(student.unet, "training", {name: taught[name] for name in INHERITED_FACTS if name in taught})
    write_note(student.unet, "student", {"steps": settings.num_inference_steps, "guidance": settings.guidance_scale})
    run = facts.run_id(identity, settings.seed, settings.optimizer, settings.learning_rate)
    facts.update_facts(
        student,
        run=run,
        recipe="distillation",
        loss="trajectory and distribution-matching",
        **origin.facts_for_derived_model(taught),
    )
