"""Upload a model and its card to the Hub, and nothing else."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from ..config.data import DataConfig
from ..config.options import HubOptions, ModelOptions, Options, option, option_of
from ..errors import InputError
from .arguments import Report, add_config, add_model, read_config


@dataclass(frozen=True, kw_only=True)
class PushOptions(HubOptions):
    allow_pickle: bool = option_of(ModelOptions, "allow_pickle")


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Options):
    train_data_dir: str | Path | None = option(
        None, "a folder of the model's training pictures, to check it against first", group="checking for copies"
    )
    dataset_name: str | Path | None = option_of(DataConfig, "dataset_name")
    dataset_config_name: str | None = option_of(DataConfig, "dataset_config_name")
    split: str | None = option_of(DataConfig, "split")
    image_column: str | None = option_of(DataConfig, "image_column")
    condition_dir: str | Path | None = option_of(DataConfig, "condition_dir")
    condition_column: str | None = option_of(DataConfig, "condition_column")
    skip_damaged: bool = option_of(DataConfig, "skip_damaged")
    cache_dir: str | Path | None = option_of(DataConfig, "cache_dir")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_config(parser, PushOptions)
    add_config(parser, CheckOptions)


def run(args: argparse.Namespace) -> Report:
    options = read_config(args, PushOptions)
    if not options.hub_model_id:
        raise InputError("name the repository with --hub_model_id org/name")
    from ..hub.upload import push

    repo_id = push(
        args.model,
        options.hub_model_id,
        private=options.hub_private_repo,
        token=options.hub_token,
        hub_overwrite=options.hub_overwrite,
        allow_pickle=options.allow_pickle,
        allow_copies=options.allow_copies,
        **{name: value for name, value in vars(read_config(args, CheckOptions)).items() if value},
    )
    return Report({"repo_id": repo_id}, [f"Pushed to {repo_id}"], is_on_disk=True)
