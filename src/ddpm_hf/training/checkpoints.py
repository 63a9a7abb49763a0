"""Writing checkpoints in the background. Each is also a model folder that stock diffusers opens."""

import copy
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..errors import RunError, first_line
from ..hub.export import export
from ..pipeline import DDPMPipeline
from ..runs.names import MODEL_FILES, STATE_TENSORS
from ..runs.run_folder import RunFolder
from ..storage import follow_umask

KEPT = "`--resume_from_checkpoint latest` continues from the last good checkpoint"


def host_copy(pipeline: DDPMPipeline) -> DDPMPipeline:
    unet = copy.deepcopy(pipeline.unet).to("cpu")
    for parameter in unet.parameters():
        parameter.data = parameter.data.contiguous()
    return DDPMPipeline(unet, copy.deepcopy(pipeline.scheduler))


@contextmanager
def _writing(target: object) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {target}: {first_line(error)}. Once there is room, {KEPT}") from error


class CheckpointWriter:
    def __init__(self, folder: RunFolder, limit: int | None, repo_id: str | None) -> None:
        self.folder, self.limit, self.repo_id = folder, limit, repo_id
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, pipeline: DDPMPipeline, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Returns once training may change the tensors again."""
        self.wait()
        handed_over = threading.Event()
        # In a list, so that the writer can let go of them.
        contents = [(host_copy(pipeline), {name: value.contiguous().cpu() for name, value in tensors.items()})]
        self._pending = self._thread.submit(self._write, contents, state, handed_over)
        self._pending.add_done_callback(lambda _: handed_over.set())
        if pipeline.device.type == "cpu":
            # Some are the live tensors, and the rest would add to the next step's memory. The disk is not waited for.
            handed_over.wait()

    def wait(self, block: bool = True) -> None:
        """Raise any error of the background write."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def export(self, save: Callable[[Path], None]) -> None:
        """Make what `save` writes the folder's model."""
        with _writing(f"the model to {self.folder.root}"):
            self.folder.take_over()
            export(self.folder, save, self.folder.continues, self.repo_id)
            self.folder.continues = True

    def _write(
        self,
        contents: list[tuple[DDPMPipeline, dict[str, Tensor]]],
        state: dict[str, Any],
        handed_over: threading.Event,
    ) -> None:
        checkpoint = self.folder.root / f"checkpoint-{state['step']}"
        with _writing(checkpoint), self.folder.new_checkpoint(state) as staging:
            _save_finite(*contents.pop(), staging, state["step"])
            handed_over.set()
        # A run folder is one model, to `from_pretrained` too: that of its last checkpoint or export.
        self.export(lambda staging: _copy_model(checkpoint, staging))
        with _writing(checkpoint):
            self.folder.prune(self.limit)


def _save_finite(pipeline: DDPMPipeline, tensors: dict[str, Tensor], folder: Path, step: int) -> None:
    if not all(value.isfinite().all() for value in (*tensors.values(), *pipeline.unet.parameters())):
        raise RunError(f"the weights overflowed by step {step} and were not saved. Lower --learning_rate; {KEPT}")
    pipeline.save_pretrained(folder)
    save_file(tensors, folder / STATE_TENSORS)
    follow_umask(folder / STATE_TENSORS)


def _copy_model(checkpoint: Path, target: Path) -> None:
    for name in MODEL_FILES:
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(checkpoint / name, target / name)
