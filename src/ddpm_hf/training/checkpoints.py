"""Writing checkpoints in the background. Each is also a model folder that stock diffusers opens."""

import copy
import filecmp
import math
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import UnsavedError, first_line, flag
from ..hub.export import export
from ..hub.upload import Repository
from ..pipeline.pipeline import DDPMPipeline
from ..runs.checkpoints import checkpoints
from ..runs.names import AUTOENCODER_FILES, MODEL_FILES, OPTIONAL_MODEL_FILES, STATE_TENSORS
from ..runs.run_folder import RunFolder
from ..runtime.storage import follow_umask
from .callbacks import CALLBACK_PREFIX, TrainState


def _what_is_kept() -> str:
    return f"`{flag('resume_from_checkpoint', 'latest')}` continues from the last good checkpoint"


def host_copy(pipeline: DDPMPipeline) -> DDPMPipeline:
    """Return a copy that training does not change. Its weights never take room on the device."""
    parts = {"unet": host_network(pipeline.unet), "scheduler": copy.deepcopy(pipeline.scheduler)}
    if pipeline.vqvae is not None and pipeline.vqvae.device.type != "cpu":
        parts["vqvae"] = host_network(pipeline.vqvae)
    copied = pipeline.with_parts(**parts)
    copied.clusters = pipeline.clusters and host_network(pipeline.clusters).cpu()
    return copied


def host_network[Module: nn.Module](network: Module) -> Module:
    return copy.deepcopy(network, {id(parameter): _on_host(parameter) for parameter in network.parameters()})


def _on_host(parameter: Tensor) -> Tensor:
    return nn.Parameter(parameter.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))


def checkpoint_megabytes(state: TrainState, further_networks: int) -> int:
    """Return the size of a checkpoint, without any autoencoder, which all of them share."""
    weights = sum(parameter.nbytes for parameter in state.pipeline.unet.parameters()) / 1e6
    return math.ceil(weights * (further_networks + (3 if state.settings.optimizer == "muon" else 4)))


@contextmanager
def _writing(target: object) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        message = f"cannot write {target}: {first_line(error)}. Once there is room, {_what_is_kept()}"
        raise UnsavedError(message) from error


class CheckpointWriter:
    def __init__(self, folder: RunFolder, repository: Repository | None, hub_model_id: str | None) -> None:
        self.folder = folder
        self.repository = repository
        self.hub_model_id = hub_model_id
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[Path] | None = None

    def save(
        self,
        pipeline: DDPMPipeline,
        exported: DDPMPipeline,
        tensors: dict[str, Tensor],
        state: dict[str, Any],
        limit: int | None,
    ) -> None:
        """Write a checkpoint, put `exported` at the top of the folder, and keep the newest `limit` checkpoints.

        Returns once training may change the tensors again.
        """
        self.wait()
        handed_over = threading.Event()
        # In a list, so that the writer can let go of them.
        contents = [(host_copy(pipeline), {name: value.contiguous().cpu() for name, value in tensors.items()})]
        top = None if exported is pipeline else host_copy(exported)
        self._pending = self._thread.submit(self._write, contents, top, state, limit, handed_over)
        self._pending.add_done_callback(lambda _: handed_over.set())
        if pipeline.device.type == "cpu":
            # Some are the live tensors, and the rest would add to the next step's memory. The disk is not waited for.
            handed_over.wait()

    def wait(self, block: bool = True) -> Path | None:
        """Return the checkpoint that has been written since the last call, if any. Raises any error of that write."""
        if not self._pending or not (block or self._pending.done()):
            return None
        pending, self._pending = self._pending, None
        return pending.result()

    def export(self, save: Callable[[Path], None]) -> None:
        """Make what `save` writes the folder's model."""
        with _writing(f"the model to {self.folder.root}"):
            self.folder.take_over()
            repo_id = self.repository.id if self.repository else self.hub_model_id
            export(self.folder, save, self.folder.continues, repo_id)
            self.folder.continues = True

    def _write(
        self,
        contents: list[tuple[DDPMPipeline, dict[str, Tensor]]],
        top: DDPMPipeline | None,
        state: dict[str, Any],
        limit: int | None,
        handed_over: threading.Event,
    ) -> Path:
        checkpoint = self.folder.root / f"checkpoint-{state['step']}"
        with _writing(checkpoint), self.folder.new_checkpoint(state) as staging:
            _save_finite(*contents.pop(), staging, state["step"])
            handed_over.set()
            _share_autoencoder(staging, checkpoints(self.folder.root).values())
        # A run folder is one model, to `from_pretrained` too.
        self.export(top.save_pretrained if top else partial(_copy_model, checkpoint))
        with _writing(checkpoint):
            self.folder.prune(limit)
        return checkpoint


def _save_finite(pipeline: DDPMPipeline, tensors: dict[str, Tensor], folder: Path, step: int) -> None:
    own = [value for name, value in tensors.items() if not name.startswith(CALLBACK_PREFIX)]
    if not all(value.isfinite().all() for value in (*own, *pipeline.unet.parameters())):
        raise UnsavedError(
            f"the weights overflowed by step {step} and were not saved. Lower {flag('learning_rate')}; "
            + _what_is_kept()
        )
    pipeline.save_pretrained(folder)
    save_file(tensors, folder / STATE_TENSORS)
    follow_umask(folder / STATE_TENSORS)


def _share_autoencoder(checkpoint: Path, others: Iterable[Path]) -> None:
    """Make a latent checkpoint's largest file a hard link to another's. The model at the top keeps its own copy."""
    own = checkpoint / AUTOENCODER_FILES[-1]
    for other in (folder / AUTOENCODER_FILES[-1] for folder in others if own.exists()):
        with suppress(OSError):  # not every file system has hard links
            if filecmp.cmp(own, other, shallow=False):
                own.with_suffix(".link").hardlink_to(other)
                own.with_suffix(".link").replace(own)
                return


def _copy_model(checkpoint: Path, target: Path) -> None:
    for name in (*MODEL_FILES, *(name for name in OPTIONAL_MODEL_FILES if (checkpoint / name).exists())):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(checkpoint / name, target / name)
