"""Saving a pipeline so that stock diffusers opens it, and so that it names nothing on this machine."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ..runtime.storage import follow_umask

_WEIGHTS = "*/diffusion_pytorch_model*.safetensors"


def forget_local_names(parts: dict[str, Any]) -> None:
    for part in parts.values():
        if part.config.get("_name_or_path"):
            part.register_to_config(_name_or_path="")


@contextmanager
def writing_weights(folder: Path) -> Iterator[None]:
    """Make safetensors behave like other files: follow the umask, and raise an `OSError` for a full disk."""
    before = {path: path.stat().st_mtime_ns for path in folder.glob(_WEIGHTS)}
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from error
    for path in folder.glob(_WEIGHTS):
        if before.get(path) != path.stat().st_mtime_ns:
            follow_umask(path)


def with_stock_names(model_index: str) -> str:
    """The text of `model_index.json`, naming only classes of diffusers."""
    index = json.loads(model_index)
    index.pop("_name_or_path", None)
    if index["vqvae"][0] is None:
        del index["vqvae"]
    index["_class_name"] = "LDMPipeline" if "vqvae" in index else "DDPMPipeline"
    if index["scheduler"][1] == "DDPMScheduler":
        index["scheduler"][0] = "diffusers"
    return json.dumps(index, indent=2, sort_keys=True) + "\n"
