"""The commands that make and publish a model: `demo`, `inspect`, `train`, `distill`, `tune` and `push`."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields
from datetime import timedelta
from importlib.resources import files
from pathlib import Path
from typing import Any

import ddpm_hf

from ..config.data import DataConfig
from ..config.options import DeviceOptions, HubOptions, ModelOptions, Options, option, option_of
from ..config.training import DistillConfig, TrainConfig
from ..errors import InputError
from ..runs.names import GRID, model_files
from .arguments import Report

logger = logging.getLogger(__name__)

PAIRS_IN_A_ROW = 5
CREDIT = "Fashion-MNIST by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research), MIT licence"
PICTURES = str(files("ddpm_hf.data") / "fashion_mnist" / "fashion_mnist.parquet")


@dataclass(frozen=True, kw_only=True)
class DemoOptions(DeviceOptions):
    output_dir: str | Path = option("ddpm-demo", "where the model and its grid go", group="run")
    max_train_minutes: float = option(2.5, "stop after this much training")
    max_train_steps: int | None = option(None, "stop sooner, at this step")
    overwrite_output_dir: bool = option(False, "replace a run that is not a demo")


class DemoConfig(TrainConfig):
    command = "demo"


def demo(options: DemoOptions) -> Report:
    """Train on the bundled Fashion-MNIST pictures, save, reload, and write a grid of samples."""
    from ..hub.grids import sample_grid
    from ..runs.model_folder import read_marker
    from ..runs.pictures import write_grid

    holds_a_demo = read_marker(Path(options.output_dir)).get("command") == DemoConfig.command
    flags: dict[str, Any] = vars(options) | {"overwrite_output_dir": options.overwrite_output_dir or holds_a_demo}
    result = ddpm_hf.train(DemoConfig(dataset_name=PICTURES, data_credit=CREDIT, model="tiny", **flags))
    samples = sample_grid(ddpm_hf.load_pipeline(result.output_dir, device=options.device), 64, 20)
    grid_file = write_grid(samples, result.output_dir, GRID)
    data = {"output_dir": result.output_dir, "grid": grid_file, "steps": result.steps}
    return Report(data, [f"Trained {result.steps:,} steps. Open {grid_file}"], is_on_disk=True)


@dataclass(frozen=True, kw_only=True)
class InspectOptions(DataConfig):
    output_dir: str | Path | None = option(None, "write the first pictures here", group="pictures")
    num_images: int = option(64, "how many of them", within=(1,))
    overwrite_output_dir: bool = option(False, "replace earlier pictures there")


def inspect(config: InspectOptions) -> Report:
    """Show the data as training will see it."""
    import numpy as np
    import torch

    from ..data.cache import choose_size, prepare
    from ..data.report import class_counts, class_grid, describe
    from ..data.sources import open_source
    from ..data.training_set import TrainingSet, with_conditions
    from ..images import grid, to_pil
    from ..models.pairing import resized
    from ..runs.pictures import PictureFolder, numbered_stems
    from ..runtime.storage import cache_root

    source = open_source(config)
    stems = numbered_stems(min(config.num_images, len(source)))
    with PictureFolder(config.output_dir) if config.output_dir else nullcontext() as folder:
        if folder:
            folder.protect(source.files())
            folder.check_room(stems, config.overwrite_output_dir)
        pictures = prepare(source, config, choose_size(source, config), config.channels)
        chosen, columns = class_grid(pictures)
        blank = torch.ones(1, *pictures.shape)
        singles = (pictures.batch(np.array([index])) if index >= 0 else blank for index in chosen)
        cells = [to_pil(single, pictures.has_bands)[0] for single in singles]
        if source.pairing:  # each condition stands before its picture
            pairs = with_conditions(TrainingSet(source, pictures, chosen, pictures, chosen), config)
            conditions = resized(pairs.conditions_of(source.pairing, chosen.clip(min=0)), pictures.size)
            shown_pairs = zip(to_pil(conditions), cells, chosen)
            cells = [
                side.convert("RGB") for left, right, at in shown_pairs for side in (left if at >= 0 else right, right)
            ]
            columns = 2 * (columns or PAIRS_IN_A_ROW)
        if folder:
            shown = np.arange(min(config.num_images, len(pictures)))
            batches = (to_pil(pictures.batch(shown[start : start + 64]), pictures.has_bands) for start in shown[::64])
            grid_file = folder.write_all(
                stems, batches, lambda first: grid(cells if source.class_names or source.pairing else first, columns)
            )
        else:
            grid_file = cache_root(config.cache_dir) / f"inspect-{pictures.digest[:8]}.png"
            grid(cells, columns).save(grid_file)
    data = {
        "count": len(pictures),
        "size": pictures.size,
        "channels": pictures.channels,
        "value_ranges": pictures.ranges,
        "duplicates": len(pictures) - len(pictures.distinct),
        "split": source.split,
        "pairs": source.pairing and {"factor": source.pairing.factor, "map": source.pairing.map},
        "classes": class_counts(source, pictures),
        "passed_over": source.passed_over,
        "damaged": list(pictures.damaged.values()),
        "notes": source.notes,
        "grid": grid_file,
    }
    return Report(data, [*describe(source, pictures, every_class=True), f"Grid: {grid_file}"])


@dataclass(frozen=True, kw_only=True)
class ScriptOptions(Options):
    enable_xformers_memory_efficient_attention: bool = option(
        False,
        "xformers is not used; attention runs on PyTorch's own memory-efficient kernels",
        group="accepted from diffusers' example script, with no effect",
    )
    local_rank: int | None = option(None, "--local_rank is not used; the launcher's LOCAL_RANK is")


def train(own: Callable[[TrainConfig], Any] | None, config: TrainConfig, ignored: ScriptOptions) -> Report:
    """Train a model on your pictures."""
    for spec in fields(ignored):
        if getattr(ignored, spec.name) is not spec.default:
            logger.info("Note: %s", spec.metadata["help"])
    return _report_run((own or ddpm_hf.train)(config))


def distill(config: DistillConfig, model: str) -> Report:
    """Train a student that makes a model's pictures in a few steps."""
    return _report_run(ddpm_hf.distill(model, config))


def _report_run(result: "ddpm_hf.TrainResult") -> Report:
    outcome = f"{result.output_dir} was already finished" if result.already_finished else f"Saved {result.output_dir}"
    lines = [f"{outcome} after {result.steps:,} steps in {timedelta(seconds=round(result.seconds))}"]
    if result.held_out_loss is not None:
        lines.append(f"Held-out loss: {result.held_out_loss:.4f}")
    if result.repo_id:
        lines.append(f"Pushed to {result.repo_id}")
    return Report(asdict(result), lines, is_on_disk=True)


@dataclass(frozen=True, kw_only=True)
class TuneOptions(ModelOptions):
    output_dir: str | Path | None = option(None, "a new folder for the copy (required)", group="tuning")
    overwrite_output_dir: bool = option(False, "replace the model that is there")
    step_counts: list[int] | None = option(None, "step counts to fit for (default: 4 5 6 8 10 12 15 20)", within=(1,))
    num_images: int | None = option(None, "trajectories: half to fit, half to check (default: 64)", within=(4,))
    condition_image: str | Path | None = option(None, "for a paired model: a folder of typical conditions")
    seed: int = option(0, "fixes their noise", within=(0,))


def tune(options: TuneOptions, model: str) -> Report:
    """Save a copy of a model with its fast sampler fitted."""
    if options.output_dir is None:
        raise InputError("name a folder for the tuned copy with --output_dir")
    from ..data.pairs import condition_files
    from ..hub.export import Origin, export_copy
    from ..pipeline.loading import load_resolved, resolve_model
    from ..runs.model_folder import ModelFolder
    from ..runtime.processes import start_processes
    from ..samplers.tuning import DEFAULT_PICTURES

    with ModelFolder(options.output_dir) as folder:
        location = resolve_model(model)
        pipeline = load_resolved(location, None, start_processes(options).device, options.allow_pickle)
        written = model_files(pipeline.is_latent, pipeline.guide is not None, pipeline.clusters is not None)
        is_same_model = folder.check_takes_copy_of(Path(location), written, options.overwrite_output_dir)
        origin = Origin.of(location)
        paths = list(condition_files(options.condition_image).values()) if options.condition_image else []
        conditions = paths[: options.num_images or DEFAULT_PICTURES] or None
        fits = pipeline.tune(options.step_counts, options.num_images, options.seed, condition_image=conditions)
        export_copy(pipeline, origin, folder, is_same_model)
    errors = {count: {"before": fit.error_before, "after": fit.error} for count, fit in fits.items()}
    lines = [f"{n} steps: error {fit.error_before:.2f} -> {fit.error:.2f} grey levels" for n, fit in fits.items()]
    lines.append(f"Saved {options.output_dir}; other step counts keep the default mix")
    return Report({"output_dir": options.output_dir, "errors": errors}, lines)


@dataclass(frozen=True, kw_only=True)
class PushOptions(HubOptions):
    allow_pickle: bool = option_of(ModelOptions, "allow_pickle")


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Options):
    train_data_dir: str | Path | None = option(
        None, "a folder of the model's training pictures, to check it against first", group="checking for copies"
    )
    dataset_name: str | Path | None = option_of(DataConfig, "dataset_name")
    data_files: str | None = option_of(DataConfig, "data_files")
    dataset_config_name: str | None = option_of(DataConfig, "dataset_config_name")
    split: str | None = option_of(DataConfig, "split")
    image_column: str | None = option_of(DataConfig, "image_column")
    condition_dir: str | Path | None = option_of(DataConfig, "condition_dir")
    condition_column: str | None = option_of(DataConfig, "condition_column")
    skip_damaged: bool = option_of(DataConfig, "skip_damaged")
    cache_dir: str | Path | None = option_of(DataConfig, "cache_dir")


def push(options: PushOptions, check: CheckOptions, model: str) -> Report:
    """Upload a model and its card to the Hub, and nothing else."""
    if not options.hub_model_id:
        raise InputError("name the repository with --hub_model_id org/name")
    repo_id = ddpm_hf.push(
        model,
        options.hub_model_id,
        private=options.hub_private_repo,
        token=options.hub_token,
        hub_overwrite=options.hub_overwrite,
        allow_pickle=options.allow_pickle,
        allow_copies=options.allow_copies,
        **{name: value for name, value in vars(check).items() if value},
    )
    return Report({"repo_id": repo_id}, [f"Pushed to {repo_id}"], is_on_disk=True)
