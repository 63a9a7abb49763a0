"""Opening a MODEL: a Hub id, a model folder, a run folder or one of its checkpoints."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import AutoencoderKL, UNet2DModel
from diffusers.utils import logging as diffusers_logging
from huggingface_hub import HfApi
from huggingface_hub.errors import HTTPError

from ..config.options import ModelOptions
from ..errors import InputError, first_line, flag, is_out_of_memory
from ..images.decoding import diagnose
from ..models.execution import lay_out
from ..runs.checkpoints import check_whole
from ..runs.model_folder import ModelFolder
from ..runs.names import INDEX, RUN_MARKER, SCHEDULER_CONFIG, STATE_JSON
from ..runtime.devices import find_device
from ..runtime.names import locate
from ..runtime.processes import start_processes
from ..scheduler import DDPMScheduler, check_is_ddpm
from .base import check_parts
from .pipeline import DDPMPipeline

logger = logging.getLogger(__name__)

_WEIGHTS_FILE = re.compile(
    r"diffusion_pytorch_model(?:\.(?P<variant>\w+))?(?:-\d+-of-\d+)?\.(?P<format>safetensors|bin)"
)


def is_picture_folder(model: str | os.PathLike) -> bool:
    """Tell whether `model` is a folder that is neither a model nor a run."""
    folder = Path(model).expanduser()
    is_model = any((folder / name).exists() for name in (INDEX, RUN_MARKER, "unet", "unet_ema")) or _is_network(folder)
    return folder.is_dir() and not is_model


def resolve_model(model: str | os.PathLike) -> str:
    """Return the folder or Hub id to load for `model`."""
    name, is_local = locate(model, "model folder")
    if not is_local:
        return name
    folder = Path(name)
    if not folder.is_dir():
        raise InputError(f"{name} is a file; name the model's folder")
    if (checkpoint := ModelFolder(folder).model_location) != folder:
        logger.info("Using %s, the newest state of this run", checkpoint)
        return str(checkpoint)
    if not (folder / INDEX).exists():
        for network in () if (folder / STATE_JSON).exists() else (folder, folder / "unet_ema", folder / "unet"):
            if _is_network(network):
                return str(network)
        raise InputError(f"{name} holds no model (no model_index.json) and no checkpoint")
    if (folder / STATE_JSON).exists():
        check_whole(folder, model_only=True)
    return str(folder)


def load_pipeline(
    model: str | os.PathLike, cache_dir: str | os.PathLike | None = None, device: Any = None, allow_pickle: bool = False
) -> DDPMPipeline:
    """Open any kind of model, and check its weights.

    Args:
        model: A Hub id, a model folder, a run folder or a checkpoint, ours or the example script's.
        cache_dir: Where downloads go. Default: the Hub's cache.
        device: Default: the best at hand.
        allow_pickle: Read the tensors, and nothing else, of a model that has only a pickled `.bin` file.
    """
    return load_resolved(resolve_model(model), cache_dir, device, allow_pickle)


def open_model(
    model: str | os.PathLike | diffusers.DiffusionPipeline, options: ModelOptions, cache_dir: str | Path | None = None
) -> DDPMPipeline:
    """Return a pipeline for a job's own use. One that is given shares its parts, and so stays on its device."""
    device = start_processes(options).device
    if isinstance(model, DDPMPipeline):
        return model.with_parts()
    if isinstance(model, diffusers.DiffusionPipeline):
        check_parts(type(model).__name__, [name for name, part in model.components.items() if part is not None])
        return DDPMPipeline(**model.components)
    return load_pipeline(model, cache_dir, device, options.allow_pickle)


def load_resolved(
    location: str, cache_dir: str | os.PathLike | None = None, device: Any = None, allow_pickle: bool = False
) -> DDPMPipeline:
    """Load what `resolve_model` returned. A live run may resolve elsewhere a second time, so this does not."""
    shows_bars = diffusers_logging.is_progress_bar_enabled()
    diffusers_logging.disable_progress_bar()  # loading two parts needs none
    try:
        pipeline = _load(location, cache_dir and os.path.expanduser(cache_dir), allow_pickle)
        _check_weights(pipeline)
    except Exception as error:  # diffusers, the Hub client and safetensors share no base class
        if is_out_of_memory(error):
            raise
        is_explained = os.path.isdir(location) or isinstance(error, InputError)
        where = "" if is_explained else " (it is no local folder, so it was looked for on the Hub)"
        raise InputError(f"cannot load the model {location}{where}: {first_line(error)}") from error
    finally:
        if shows_bars:
            diffusers_logging.enable_progress_bar()
    device = find_device(device)
    if device.type == "cpu":  # or the weights would stay mapped, and Windows would not let their files be replaced
        for network in filter(None, (pipeline.unet, pipeline.vqvae)):
            lay_out(network, torch.contiguous_format)
    return pipeline.to(device)


def _load(location: str, cache_dir: Any, allow_pickle: bool) -> DDPMPipeline:
    folder = Path(location)
    if folder.is_dir():
        paths = [*folder.glob("diffusion_pytorch_model*"), *folder.glob("unet/diffusion_pytorch_model*")]
        options = _weights_options([path.name for path in paths], allow_pickle)
        for path in paths:
            if why := diagnose(path):
                raise InputError(f"{path.name}: {why}")
        if _is_network(folder):
            return _with_the_scripts_scheduler(folder, options)
        return DDPMPipeline.from_pretrained(location, **options)
    try:
        return DDPMPipeline.from_pretrained(location, cache_dir=cache_dir)
    except (OSError, ValueError) as error:
        try:
            files = [name.removeprefix("unet/") for name in HfApi().list_repo_files(location)]
        except (OSError, ValueError, HTTPError):  # no such repository, a bad id, or no connection
            raise error from None
        return DDPMPipeline.from_pretrained(location, cache_dir=cache_dir, **_weights_options(files, allow_pickle))


def _weights_options(files: list[str], allow_pickle: bool) -> dict[str, Any]:
    """Choose among weights files: plain safetensors, then a variant such as fp16, and only then a pickle."""
    found = [match for name in files if (match := _WEIGHTS_FILE.fullmatch(name))]
    if not found:
        raise InputError("it has no weights file")
    best = min(found, key=lambda match: (match["format"] == "bin", match["variant"] or ""))
    if best["format"] == "bin" and not allow_pickle:
        raise InputError(
            f"it has no safetensors weights, only a pickled .bin; {flag('allow_pickle', True)} reads just its tensors"
        )
    return {"variant": best["variant"], "use_safetensors": best["format"] != "bin"}


def _check_weights(pipeline: DDPMPipeline) -> None:
    if not isinstance(pipeline.unet, UNet2DModel):
        raise InputError(f"its network is a {type(pipeline.unet).__name__}, not a UNet2DModel")
    if pipeline.unet.config.time_embedding_type == "fourier":
        raise InputError("its network is told noise levels, as a score-SDE model is, and not a DDPM's timesteps")
    if pipeline.is_latent and not isinstance(pipeline.vqvae, AutoencoderKL):
        raise InputError(f"its autoencoder is a {type(pipeline.vqvae).__name__}, not an AutoencoderKL")
    if pipeline.info.autoencoder and not pipeline.is_latent:
        raise InputError("it is a latent model without its autoencoder, the folder vqvae")
    for name, parameter in pipeline.unet.named_parameters():
        if parameter.is_meta:
            raise InputError(f"its weights file lacks {name}")
        if not parameter.isfinite().all():
            raise InputError("its weights are not finite (NaN or inf); use an earlier checkpoint")


def _is_network(folder: Path) -> bool:
    """Tell whether `folder` is a bare UNet, as in the checkpoints of diffusers' example script."""
    has_weights = any(folder.glob("diffusion_pytorch_model*"))
    return has_weights and (folder / "config.json").is_file() and not (folder / INDEX).exists()


def _with_the_scripts_scheduler(folder: Path, options: dict[str, Any]) -> DDPMPipeline:
    """Load a bare UNet with the example script's scheduler, which it saves only beside its final model."""
    saved = UNet2DModel.from_pretrained(folder, **options)
    # Without the EMA's settings, which the script saves in the network's config and stock then warns of.
    unet = UNet2DModel(**UNet2DModel.extract_init_dict(dict(saved.config))[0]).eval()
    unet.load_state_dict(saved.state_dict(), assign=True)
    for parent in folder.resolve().parents[:2]:
        if (parent / SCHEDULER_CONFIG).is_file():
            check_is_ddpm(DDPMScheduler.load_config(parent / SCHEDULER_CONFIG))
            return DDPMPipeline(unet, DDPMScheduler.from_pretrained(parent, subfolder="scheduler"))
    logger.warning(
        "%s has no scheduler, so the example script's default is assumed: 1,000 linear steps, predicting the noise. "
        "If it trained with another, put that at %s",
        folder,
        folder.resolve().parent / SCHEDULER_CONFIG,
    )
    return DDPMPipeline(unet, DDPMScheduler())
