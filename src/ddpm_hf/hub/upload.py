"""Uploading a model and its card, and nothing else."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, get_token

from ..errors import InputError, RunError, first_line
from ..loading import load_resolved, resolve_model
from .export import export_copy


@contextmanager
def _explained(kind: type[Exception], message: str, token: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client, its HTTP library and the network each raise their own
        cause = getattr(error, "server_message", None) or first_line(error)
        secret = token or get_token()
        raise kind(f"{message}: {cause.replace(secret, '<token>') if secret else cause}") from error


def open_repository(hub_model_id: str, private: bool = False, token: str | None = None) -> str:
    """Prove that we may write to the repository, creating it if need be; returns its full id."""
    if not (token or get_token()):
        raise InputError("pushing needs a Hub token: run `hf auth login`, set HF_TOKEN or pass --hub_token")
    api = HfApi(token=token)
    with _explained(
        InputError, f"cannot write to {hub_model_id} on the Hub; check the name and that the token may write", token
    ):
        repo_id = api.create_repo(hub_model_id, private=private or None, exist_ok=True).repo_id
        is_exposed = private and not api.model_info(repo_id).private
    if is_exposed:
        raise InputError(f"{repo_id} exists and is public, so --hub_private_repo cannot hold; choose another name")
    return repo_id


def push(model: str | os.PathLike, hub_model_id: str, private: bool = False, token: str | None = None) -> str:
    """Upload a model folder, run folder or checkpoint in one commit; returns the repository's id."""
    location = resolve_model(model)
    pipeline = load_resolved(location)
    pipeline.set_progress_bar_config(disable=True)
    repo_id = open_repository(hub_model_id, private, token)
    with tempfile.TemporaryDirectory() as staging:
        export_copy(pipeline, Path(location), Path(staging), repo_id)
        retry = shlex.join(
            ["ddpm-hf", "push", str(model), "--hub_model_id", repo_id, *["--hub_private_repo"] * private]
        )
        with _explained(RunError, f"The model is safe in {model}; retry with `{retry}`. The push failed", token):
            HfApi(token=token).upload_folder(repo_id=repo_id, folder_path=staging, commit_message="Upload with ddpm-hf")
    return repo_id
