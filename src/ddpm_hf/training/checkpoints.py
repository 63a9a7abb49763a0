"""Writing checkpoints in the background. Each is also a model folder that stock diffusers opens."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..checkpoint_folders import SPARE_PREFIX, STATE_TENSORS, checkpoints, write_state
from ..errors import RunError, first_line
from ..pipeline import DDPMPipeline
from ..storage import new_folder, remove
from .run_folder import set_aside


def host_copy(pipeline: DDPMPipeline) -> DDPMPipeline:
    unet = copy.deepcopy(pipeline.unet).to("cpu")
    for parameter in unet.parameters():
        parameter.data = parameter.data.contiguous()
    return DDPMPipeline(unet, copy.deepcopy(pipeline.scheduler))


class CheckpointWriter:
    def __init__(self, folder: Path, limit: int | None) -> None:
        self.folder, self.limit = folder, limit
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, pipeline: DDPMPipeline, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Returns once everything is copied."""
        self.wait()
        copies = {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, value in tensors.items()
        }
        self._pending = self._thread.submit(self._write, host_copy(pipeline), copies, state)

    def wait(self, block: bool = True) -> None:
        """Raise here what went wrong there."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def _write(self, pipeline: DDPMPipeline, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        step, target = state["step"], self.folder / f"checkpoint-{state['step']}"
        kept = "`--resume_from_checkpoint latest` continues from the last good one"
        if not all(value.isfinite().all() for value in (*tensors.values(), *pipeline.unet.parameters())):
            raise RunError(f"the weights overflowed by step {step} and were not saved. Lower --learning_rate; {kept}")
        try:
            for spare in list(self.folder.glob(f"{SPARE_PREFIX}checkpoint-*")):
                remove(spare)
            if target.exists() and target not in checkpoints(self.folder).values():
                set_aside(target)
            with new_folder(target) as staging:
                pipeline.save_pretrained(staging)
                save_file(tensors, staging / STATE_TENSORS)
                write_state(staging, state)
            self._prune()
        except (OSError, SafetensorError) as error:
            raise RunError(f"cannot write {target}: {first_line(error)}. Once there is room, {kept}") from error

    def _prune(self) -> None:
        surplus = list(checkpoints(self.folder).values())[: -self.limit] if self.limit else []
        if self.limit == 1 and surplus:
            # Writing takes room for two in any case, so until the next write the previous one is a free reserve.
            previous = surplus.pop()
            previous.rename(previous.with_name(SPARE_PREFIX + previous.name))
        for folder in surplus:
            remove(folder)
