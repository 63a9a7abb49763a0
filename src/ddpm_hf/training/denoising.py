"""Algorithm 1 of the paper, as a task."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..config.options import SamplingOptions
from ..config.training import TrainConfig
from ..data.rows import evenly_spaced
from ..data.stream import PictureStream
from ..data.training_set import TrainingSet
from ..errors import InputError
from ..hub.grids import PREVIEW_STEPS, SampleGrid
from ..images import grid, to_unit
from ..models import augmentation
from ..models.classes import ClassIndex, spare_row
from ..models.clusters import CLUSTER_DROPOUT
from ..models.conditioning import Conditioning, for_training
from ..models.info import update_training
from ..models.pairing import Pairing, resized
from ..models.verdict import uncleared_sources
from ..objectives import Objective, error_ratio, output_error
from ..pipeline.pipeline import DDPMPipeline
from ..pipeline.sample import Series, default_batch_size
from ..runtime.devices import send
from ..runtime.seeds import Purpose, addressed_generator
from ..samplers import tuning
from ..scheduler import DDPMScheduler
from .callbacks import TrainState, tensors_under
from .clustering import STATE_KEY
from .copy_guard import CopyGuard
from .guides import GuideKeeper
from .latents import views_in_use
from .resuming import describe_data
from .run import Run
from .task import Batch, NetworkCall, Task

logger = logging.getLogger(__name__)

TUNING_SHARE = 0.05  # of the run's time
# `stable_target`'s reference batch: how many, within how many values on a CPU and elsewhere, and for how many steps.
MAX_REFERENCES = 1024
CPU_REFERENCE_VALUES = 2**22
DEVICE_REFERENCE_VALUES = 2**24
REFERENCE_STEPS = 32
# For the held-out loss, few pictures are each noised several times, up to about this many draws and values.
DRAWS = 256
MAX_VALUES = 2**22
PAIRS_IN_A_ROW = 2


@dataclass(frozen=True)
class NetworkInTraining:
    """What a caller's own loss gets: `network(x_t, t, conditioning)`, and the model's `scheduler`."""

    call: NetworkCall
    scheduler: DDPMScheduler

    def __call__(self, x: Tensor, t: Tensor | int, conditioning: Conditioning) -> Tensor:
        """Run on x (B, C, H, W) at one timestep or (B,), and return float32."""
        return self.call(x, send(torch.as_tensor(t), x.device).expand(len(x)), conditioning)


Loss = Callable[[NetworkInTraining, Tensor, Conditioning], Tensor]


class Examples(NamedTuple):
    x0: Tensor
    t: Tensor
    noise: Tensor
    conditioning: Conditioning


class ReferenceBatch(NamedTuple):
    x0: Tensor
    labels: Tensor | None
    no_class: int | None
    cluster: Tensor | None

    def eligible(self, conditioning: Conditioning) -> Tensor:
        """Return (B or 1, references): those that fit what the network is told of each picture."""
        eligible = torch.ones(1, len(self.x0), dtype=torch.bool, device=self.x0.device)
        if conditioning.labels is not None and self.labels is not None and self.no_class is not None:
            labels = conditioning.labels[:, None]
            eligible = (labels == self.labels) | (labels == self.no_class)
        if conditioning.cluster is not None and self.cluster is not None:
            is_shared = conditioning.cluster @ self.cluster.T > 0
            eligible = eligible & (is_shared | ~conditioning.cluster.any(1, keepdim=True))
        if conditioning.augmentation is not None:  # references are not augmented
            eligible = eligible & ~conditioning.augmentation.any(1, keepdim=True)
        return eligible


class DenoisingTask(Task):
    """Learning to denoise the pictures of `data`, with our loss or the caller's `own_loss`."""

    config: TrainConfig

    def __init__(self, pipeline: DDPMPipeline, run: Run[TrainConfig], data: TrainingSet, own_loss: Loss | None) -> None:
        super().__init__(pipeline, run)
        config = self.config
        self.data = data
        self.own_loss = own_loss
        self.can_be_recorded = own_loss is None
        self.epoch_size = len(data.indices)
        self.preview_every = config.save_images_epochs and config.save_images_epochs * len(data.indices)
        self.export_every = config.save_model_epochs and config.save_model_epochs * len(data.indices)
        self.kinds = pipeline.conditioning
        self.objective = Objective(pipeline.diffusion, config.loss)
        self.stream = PictureStream(data, config.seed, config.random_flip, self.device, config.degraded_share)
        # A guide is published, so a source that may repeat its own pictures cannot be one.
        starts_fine_tuning = config.network == "pretrained" and not run.resumed
        from_source = starts_fine_tuning and not pipeline.pairing and not uncleared_sources(pipeline)
        self.guide_keeper = GuideKeeper(pipeline, from_source) if config.autoguidance else None
        self.guard = CopyGuard(pipeline, config, data, bool(run.resumed))
        self.source = self.guard.source
        # A learned variance must see the true spread of x_0, and no other picture fits a paired one's condition.
        is_balanced = config.loss == "balanced" and own_loss is None
        self.has_stable_target = is_balanced and not pipeline.diffusion.learns_variance and not pipeline.pairing
        self._references: tuple[int, ReferenceBatch] | None = None
        self._device_objective: Objective | None = None
        self._seconds_per_evaluation = math.inf
        self._grid: SampleGrid | None = None
        if config.augment:
            self.network.learn_augmentation()
        self.makes_guide = config.autoguidance
        if not config.autoguidance:
            pipeline.guide = None
        self.further_networks = sum(keeper.kept_by(config.max_train_steps or math.inf) for keeper in self.keepers)

    @property
    def keepers(self) -> list[CopyGuard | GuideKeeper]:
        """The parts that keep earlier states of the network."""
        return [self.guard, self.guide_keeper] if self.guide_keeper else [self.guard]

    def batch(self, step: int, images_seen: int, pass_index: int) -> Batch:
        """Draw pictures, timesteps and noise. Timesteps are stratified over all the passes of the step."""
        config = self.config
        size, epochs = config.train_batch_size, images_seen / len(self.data.indices)
        generator = addressed_generator(Purpose.TIMESTEPS, config.seed, step)
        t = self.objective.timesteps(config.pictures_per_step, generator).view(size, -1)[:, pass_index].contiguous()
        is_dropped = {
            name: torch.rand(size, config.passes, generator=generator)[:, pass_index] < config.label_dropout
            for name in ("labels", "image")
        }
        is_dropped["cluster"] = torch.rand(size, config.passes, generator=generator)[:, pass_index] < CLUSTER_DROPOUT
        if config.class_conditional:  # a cluster would give its class away
            is_dropped["cluster"] |= is_dropped["labels"]
        if self.data.latents:
            self.data.latents.grow(views_in_use(config, images_seen, len(self.data.indices)))
        x0, given = self.stream.batch(images_seen + pass_index * size, size)
        pairing = self.pipeline.pairing
        if config.augment and not self.data.latents:
            generator = addressed_generator(Purpose.AUGMENTATION, config.seed, step, pass_index)
            parameters = augmentation.draw_parameters(size, augmentation.chance_after(epochs), generator)
            x0 = augmentation.augment(x0, parameters)
            image = None if given.image is None else resized(given.image, x0.shape[2:])
            image = None if image is None else augmentation.augment(image, parameters)
            given = given._replace(image=image, augmentation=send(parameters, self.device))
        if pairing:
            x0, image = pairing.prepare(x0, given.image)
            given = given._replace(image=image)
        if config.augment and config.has_default_dropout:
            self.network.set_dropout(max(self.pipeline.unet.config.dropout, augmentation.dropout_after(epochs)))
        examples = Examples(x0, t, torch.randn_like(x0), for_training(self.kinds, x0, given, is_dropped))
        return Batch(examples, self._reference_batch(step) if self.has_stable_target else None)

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        """Return the loss of algorithm 1, or the caller's."""
        x0, t, noise, conditioning = batch.rows
        if self.own_loss:
            return _checked(self.own_loss(NetworkInTraining(network, self.pipeline.scheduler), x0, conditioning))
        references = batch.shared and (batch.shared.x0, batch.shared.eligible(conditioning))
        return self._objective_for(t).denoising_loss(lambda x, t: network(x, t, conditioning), x0, t, noise, references)

    @property
    def phase(self) -> float:
        return self.network.dropout

    def identity(self) -> dict[str, Any]:
        return describe_data(self.data, self.config.class_conditional)

    def input_files(self) -> Iterable[str | Path | None]:
        source = self.data.source
        return [*(source.conditions or source).files(), self.config.model_config_name_or_path]  # those of both sides

    def after_step(self, state: TrainState) -> dict[str, float]:
        if self.guide_keeper:
            self.guide_keeper.after_step(state)
        return self.guard.after_step(state)

    def check(self, state: TrainState) -> None:
        self.guard.check(state)

    def finish(self, state: TrainState) -> None:
        self.guard.finish(state)

    def state_dict(self) -> dict[str, Tensor]:
        tensors = {part.key + name: value for part in self.keepers for name, value in part.state_dict().items()}
        return tensors if self.data.clusters is None else tensors | {STATE_KEY: torch.from_numpy(self.data.clusters)}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for part in self.keepers:
            if state := tensors_under(part.key, tensors):
                part.load_state_dict(state)

    def record_progress(self, state: TrainState) -> None:
        super().record_progress(state)
        if (verdict := self.pipeline.info.history.copies) and verdict.step != state.step:
            update_training(self.pipeline.unet, copies=None)

    def exported(self) -> DDPMPipeline:
        return self.guard.exported()

    def validate(self, pipeline: DDPMPipeline) -> dict[str, float]:
        return {"held_out_loss": held_out_loss(pipeline, self.data)} if len(self.data.held_out_indices) else {}

    def preview(self) -> Image.Image:
        count = self.config.eval_batch_size
        steps = self.config.ddpm_num_inference_steps or self.pipeline.default_steps or PREVIEW_STEPS
        began = time.perf_counter()
        if pairing := self.pipeline.pairing:
            image = preview_pairs(self.pipeline, pairing, self.data, count, steps)
        else:
            self._grid = SampleGrid(self.pipeline, count, steps)
        self._seconds_per_evaluation = (time.perf_counter() - began) / (count * steps)
        return self._grid.image() if self._grid else image

    def card_grid(self, preview: Image.Image | None) -> Image.Image | None:
        pipeline, samples = self.exported(), self._grid
        if pipeline.pairing or uncleared_sources(pipeline):
            return None
        if preview is None or samples is None or pipeline is not self.pipeline:
            samples = SampleGrid(pipeline, self.config.eval_batch_size, self.config.ddpm_num_inference_steps)
        return samples.image_without(self.guard.copy_check)

    def refine(self, seconds: float) -> bool:
        """Fit the fast sampler, if that was asked for or is cheap."""
        evaluations = tuning.evaluations_to_tune(tuning.DEFAULT_STEP_COUNTS, tuning.DEFAULT_PICTURES)
        cost = evaluations * self._seconds_per_evaluation
        is_wanted = cost < TUNING_SHARE * seconds if self.config.tune is None else self.config.tune
        if not is_wanted or self.pipeline.default_steps:  # an upscaler's few steps have nothing to fit
            return False
        logger.info("Fitting the fast sampler")
        pairing, indices = self.pipeline.pairing, self.data.indices[: tuning.DEFAULT_PICTURES]
        self.exported().tune(condition_image=to_unit(self.data.conditions_of(pairing, indices)) if pairing else None)
        return True

    def _reference_batch(self, step: int) -> ReferenceBatch:
        number = step // REFERENCE_STEPS
        if self._references is None or self._references[0] != number:
            values = CPU_REFERENCE_VALUES if self.device.type == "cpu" else DEVICE_REFERENCE_VALUES
            count = max(1, min(MAX_REFERENCES, values // math.prod(self.pipeline.sample_shape)))
            x0, given = self.stream.references(number, count)
            told = for_training(self.kinds, x0, given)
            self._references = number, ReferenceBatch(x0, told.labels, spare_row(self.pipeline.unet), told.cluster)
        return self._references[1]

    def _objective_for(self, t: Tensor) -> Objective:
        """Return the objective whose tables lie where the timesteps do: on the host, except in a CUDA graph."""
        if t.is_cpu:
            return self.objective
        if self._device_objective is None:
            self._device_objective = replace(self.objective, diffusion=self.objective.diffusion.to(t.device))
        return self._device_objective


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise InputError("loss must return a tensor that depends on the network's output")
    return loss.mean()


def held_out_loss(pipeline: DDPMPipeline, data: TrainingSet) -> float:
    """Measure L_simple, whatever the network predicts, always at the same evenly spread timesteps and noise."""
    diffusion, device = pipeline.diffusion, pipeline.execution_device
    draws = min(DRAWS, MAX_VALUES // math.prod(pipeline.sample_shape))
    indices = np.tile(data.held_out_indices, max(1, draws // len(data.held_out_indices)))
    generator = addressed_generator(Purpose.HELD_OUT, 0)
    quantiles = (torch.randperm(len(indices), generator=generator) + 0.5) / len(indices)
    timesteps = (quantiles * len(diffusion)).long()
    network = pipeline.network()
    errors = []
    size = default_batch_size(pipeline)
    for start in range(0, len(indices), size):
        chosen, t = indices[start : start + size], timesteps[start : start + size]
        x0 = data.held_out_samples(chosen).to(device)
        noise = torch.stack([torch.randn(x0.shape[1:], generator=generator) for _ in chosen]).to(device)
        image = data.held_out_conditions.batch(chosen) if data.held_out_conditions else None
        if pipeline.pairing:
            x0, image = pipeline.pairing.prepare(x0, image)
        given = Conditioning(labels=torch.from_numpy(data.held_out.labels[chosen]), image=image)
        output = network(diffusion.q_sample(x0, t, noise), t, for_training(pipeline.conditioning, x0, given))
        errors.append(output_error(diffusion, output, x0, noise, t).cpu() * error_ratio(diffusion, t, "epsilon"))
    return float(torch.cat(errors).mean())


def preview_pairs(pipeline: DDPMPipeline, pairing: Pairing, data: TrainingSet, count: int, steps: int) -> Image.Image:
    """Draw condition, sample and truth side by side, for held-out pairs if there are any."""
    is_held_out = len(data.held_out_indices) > 0
    pictures = data.held_out if is_held_out else data.pictures
    indices = data.held_out_indices if is_held_out else data.indices
    indices = indices[evenly_spaced(len(indices), count)]
    truths = pictures.batch(indices)
    conditions = data.conditions_of(pairing, indices, is_held_out)
    labels = [ClassIndex(label) if label >= 0 else None for label in pictures.labels[indices].tolist()]
    options = SamplingOptions(num_inference_steps=min(steps, pipeline.num_train_timesteps))
    series = Series(pipeline, options, labels if pipeline.class_names else (), conditions=conditions)
    columns = [resized(conditions, truths.shape[2:]), series.pictures(range(len(indices))), truths]
    cells = [cell.convert("RGB") for row in zip(*map(pipeline.to_pil, columns)) for cell in row]
    return grid(cells, 3 * PAIRS_IN_A_ROW)
