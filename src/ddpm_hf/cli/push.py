"""Upload a model and its card to the Hub, and nothing else."""

import argparse
from dataclasses import dataclass

from ..errors import InputError
from ..runtime.options import HubOptions, ModelOptions, option_of
from .arguments import Report, add_config, add_model, read_config


@dataclass(frozen=True, kw_only=True)
class PushOptions(HubOptions):
    allow_pickle: bool = option_of(ModelOptions, "allow_pickle")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_config(parser, PushOptions)


def run(args: argparse.Namespace) -> Report:
    options = read_config(args, PushOptions)
    if not options.hub_model_id:
        raise InputError("name the repository with --hub_model_id org/name")
    from ..hub.upload import push

    repo_id = push(
        args.model,
        options.hub_model_id,
        private=bool(options.hub_private_repo),
        token=options.hub_token,
        hub_overwrite=options.hub_overwrite,
        allow_pickle=options.allow_pickle,
        allow_copies=bool(options.allow_copies),
    )
    return Report({"repo_id": repo_id}, [f"Pushed to {repo_id}"], is_on_disk=True)
