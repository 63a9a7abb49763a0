"""Checking a hand-written network config before any work is done with it."""

import inspect
from typing import Any

import torch
from diffusers import UNet2DModel

from ....errors import InputError, first_line, flag
from ....unet import as_pair, check_size

_ARGUMENTS = {name: spec.default for name, spec in inspect.signature(UNet2DModel.__init__).parameters.items()}


def check_unet_config(config: dict[str, Any], name: str) -> None:
    try:
        _check(config)
    except InputError as error:
        raise InputError(f"{name} cannot be used: {error}") from error
    except Exception as error:  # diffusers and PyTorch complain in many ways
        raise InputError(f"{name} does not make a working UNet2DModel: {first_line(error)}") from error


def _check(given: dict[str, Any]) -> None:
    kind = str(given.get("_class_name", "UNet2DModel"))
    if kind != "UNet2DModel":
        hint = "; name the model's folder or its unet/config.json" if kind.endswith("Pipeline") else ""
        raise InputError(f"it describes a {kind}, not a UNet2DModel{hint}")
    # What diffusers wrote may hold its own extras, such as an EMA's settings.
    unknown = [key for key in given if key not in _ARGUMENTS and not key.startswith("_")]
    if unknown and not {"_diffusers_version", "_use_default_values", "_name_or_path"} & given.keys():
        raise InputError(f"UNet2DModel has no setting {unknown[0]!r}")
    config = _ARGUMENTS | given
    widths, groups = config["block_out_channels"], config["norm_num_groups"]
    for key in ("down_block_types", "up_block_types"):
        if len(config[key]) != len(widths):
            raise InputError(f"block_out_channels has {len(widths)} levels, but {key} has {len(config[key])}")
    if uneven := [width for width in widths if groups and width % groups]:
        raise InputError(f"norm_num_groups is {groups}, which does not divide the width {uneven[0]}")
    if config["class_embed_type"] is not None:
        raise InputError(f"class_embed_type must be null; {flag('class_conditional')} adds the class embedding")
    if config["sample_size"] is not None:
        check_size(as_pair(config["sample_size"]), 1)
    if config["time_embedding_type"] not in ("positional", "learned"):
        raise InputError(f"time_embedding_type {config['time_embedding_type']!r} does not take DDPM's timesteps")
    with torch.device("meta"):  # shapes only
        unet = UNet2DModel.from_config(given, num_class_embeds=None, num_train_timesteps=1)
        side = 2 ** len(widths)
        unet(torch.empty(1, config["in_channels"], side, side), torch.zeros(1, dtype=torch.long))
