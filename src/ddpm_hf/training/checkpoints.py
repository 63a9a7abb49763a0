"""Writing checkpoints in the background. Each is also a model folder that stock diffusers opens."""

import copy
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..checkpoint_folders import SPARE_PREFIX, STATE_TENSORS, checkpoints, write_state
from ..errors import RunError, first_line
from ..pipeline import DDPMPipeline
from ..storage import new_folder, remove
from .run_folder import set_aside

KEPT = "`--resume_from_checkpoint latest` continues from the last good one"


def host_copy(pipeline: DDPMPipeline) -> DDPMPipeline:
    unet = copy.deepcopy(pipeline.unet).to("cpu")
    for parameter in unet.parameters():
        parameter.data = parameter.data.contiguous()
    return DDPMPipeline(unet, copy.deepcopy(pipeline.scheduler))


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {target}: {first_line(error)}. Once there is room, {KEPT}") from error


class CheckpointWriter:
    def __init__(self, folder: Path, limit: int | None) -> None:
        self.folder, self.limit = folder, limit
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, pipeline: DDPMPipeline, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Returns once training may change the tensors again."""
        self.wait()
        copies = {name: value.contiguous().cpu() for name, value in tensors.items()}
        target = self.folder / f"checkpoint-{state['step']}"
        staged = self._thread.submit(self._stage, target, host_copy(pipeline), copies, state["step"])
        self._pending = self._thread.submit(self._commit, target, staged, state)
        if pipeline.device.type == "cpu":
            # Some are the live tensors, and the rest would add to the next step's memory. The disk is not waited for.
            wait([staged])

    def wait(self, block: bool = True) -> None:
        """Raise here what went wrong there."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def _stage(
        self, target: Path, pipeline: DDPMPipeline, tensors: dict[str, Tensor], step: int
    ) -> tuple[Path, ExitStack]:
        """The files under a temporary name, and what renames them on closing."""
        if not all(value.isfinite().all() for value in (*tensors.values(), *pipeline.unet.parameters())):
            raise RunError(f"the weights overflowed by step {step} and were not saved. Lower --learning_rate; {KEPT}")
        with _writing(target), ExitStack() as unfinished:
            for spare in list(self.folder.glob(f"{SPARE_PREFIX}checkpoint-*")):
                remove(spare)
            if target.exists() and target not in checkpoints(self.folder).values():
                set_aside(target)
            staging = unfinished.enter_context(new_folder(target))
            pipeline.save_pretrained(staging)
            save_file(tensors, staging / STATE_TENSORS)
            return staging, unfinished.pop_all()

    def _commit(self, target: Path, staged: Future[tuple[Path, ExitStack]], state: dict[str, Any]) -> None:
        staging, unfinished = staged.result()
        with _writing(target):
            with unfinished:
                write_state(staging, state)
            self._prune()

    def _prune(self) -> None:
        surplus = list(checkpoints(self.folder).values())[: -self.limit] if self.limit else []
        if self.limit == 1 and surplus:
            # Writing takes room for two in any case, so until the next write the previous one is a free reserve.
            previous = surplus.pop()
            previous.rename(previous.with_name(SPARE_PREFIX + previous.name))
        for folder in surplus:
            remove(folder)
