"""Upload a model and its card to the Hub, and nothing else."""

import argparse

from .arguments import Report, add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--hub_model_id", required=True, help="org/name")
    parser.add_argument("--hub_private_repo", action="store_true", help="make the repository private")
    parser.add_argument(
        "--hub_overwrite", action="store_true", help="replace an unrelated model, or a card edited on the Hub"
    )
    parser.add_argument("--hub_token", help="default: the token you logged in with")


def run(args: argparse.Namespace) -> Report:
    from ..hub.upload import push

    repo_id = push(
        args.model, args.hub_model_id, args.hub_private_repo, args.hub_token, args.hub_overwrite, args.allow_pickle
    )
    return Report({"repo_id": repo_id}, [f"Pushed to {repo_id}"], is_on_disk=True)
