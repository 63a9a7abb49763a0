"""A training run's folder: its log, previews and checkpoints, where it resumes, and replacing the run before it."""

import json
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from PIL import Image

from ..errors import InputError, flag
from ..models.migrations import upgrade_settings
from ..runtime.exits import how_to_resume
from .checkpoints import check_whole, checkpoints, newest_whole, read_state, write_state
from .model_folder import ModelFolder, read_marker
from .names import INDEX, LOG, MODEL_FILES, NEXT_RUN, PREVIEWS, RUN_MARKER, SAMPLES, SPARE_PREFIX
from .output_folder import Entry, OutputFolder

logger = logging.getLogger(__name__)

_LINE_START = b'{"step": '


def read_log(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yield each whole line of ours, with what it says. A kill or a full disk may have cut one short."""
    for line in path.read_bytes().splitlines(keepends=True) if path.is_file() else []:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int):
            yield line, record


def _claim_tail(folder: OutputFolder, name: str) -> None:
    """List a log as ours again if, after a kill, it has only gained lines of ours since the last checkpoint."""
    if name not in folder.file_list.entries or not (folder.root / name).is_file():
        return
    content, entry = (folder.root / name).read_bytes(), folder.file_list.entries[name][-1]
    tail = content[entry.size :].splitlines()
    is_ours = all(line.startswith(_LINE_START) or _LINE_START.startswith(line) for line in tail)
    if tail and is_ours and xxhash.xxh3_128_hexdigest(content[: entry.size]) == entry.checksum:
        folder.file_list.add({name: Entry(len(content), xxhash.xxh3_128_hexdigest(content), entry.standing)})


class LogFile:
    """A log of one JSON object a line. It hashes only what it writes, so a line that the user adds is an edit."""

    def __init__(self, folder: OutputFolder, name: str, content: bytes) -> None:
        self.folder, self.name = folder, name
        self.size, self.digest = len(content), xxhash.xxh3_128(content)
        folder.write(name, lambda path: path.write_bytes(content))

    def append(self, step: int, values: dict[str, Any]) -> None:
        line = (json.dumps({"step": step, **values}) + "\n").encode()
        with self.folder.mutex:
            with (self.folder.root / self.name).open("ab") as file:
                file.write(line)
            self.size += len(line)
            self.digest.update(line)

    def update_list(self) -> None:
        with self.folder.mutex:
            self.folder.file_list.add({self.name: Entry(self.size, self.digest.hexdigest())})
            self.folder.file_list.settle(self.name)


_TRACKER_FILES = "events.out.tfevents."


def read_run_state(checkpoint: Path) -> dict[str, Any]:
    """Return a checkpoint's state in today's format."""
    state = read_state(checkpoint)
    return state | {"settings": upgrade_settings(state, read_marker(checkpoint.absolute().parent))}


def _preview_name(step: int) -> str:
    return f"{PREVIEWS}/step-{step:07d}.png"


class RunFolder(ModelFolder):
    """The output folder of a training run.

    A run that replaces another, or leaves later checkpoints behind, changes nothing until it has a checkpoint. Until
    that takeover its log and previews go into `next-run/`.
    """

    log: LogFile | None = None
    continues = False  # whether the model at the top is an earlier state of this run
    awaits_takeover = False

    def find_checkpoint(self, asked: str | Path | None, overwrite: bool, base: str | os.PathLike | None) -> Path | None:
        """Return the checkpoint to resume from, if any. Refuse a folder in which the run would destroy something."""
        checkpoint = self._locate(asked, overwrite)
        _claim_tail(self, LOG)
        if checkpoint and self._holds(checkpoint):
            self.continues = True
            return checkpoint
        choose_another = f"choose another {flag('output_dir')}"
        if not checkpoint and base and Path(base).exists() and self._is_replaced_by_a_run(Path(base)):
            raise InputError(f"the model to start from lies in {self.root}, and would be replaced; {choose_another}")
        self.check_free((*MODEL_FILES, SAMPLES, LOG, RUN_MARKER))
        if (self.exists(INDEX) or checkpoints(self.root)) and not overwrite:
            ways = f"{how_to_resume()}, " if checkpoints(self.root) else ""
            ways += f"replace it with {flag('overwrite_output_dir', True)}, or {choose_another}"
            raise InputError(f"{self.root} already holds a run: {ways}")
        if any(self.root.glob("checkpoint-[0-9]*/*")) and not overwrite:
            raise InputError(f"{self.root} already holds a run of another program; {choose_another}")
        return checkpoint

    def _locate(self, asked: str | Path | None, overwrite: bool) -> Path | None:
        if asked is None:
            return None
        if str(asked) != "latest":
            checkpoint = next((path for path in (Path(asked), self.root / asked) if os.path.lexists(path)), None)
            if checkpoint is None:
                raise InputError(f"the checkpoint {asked} does not exist")
            check_whole(checkpoint)
            return checkpoint
        checkpoint = newest_whole(self.root)
        if checkpoint is None and checkpoints(self.root) and not overwrite:
            raise InputError(f"every checkpoint in {self.root} is damaged; restore one, or change {flag('output_dir')}")
        return checkpoint

    def _holds(self, checkpoint: Path) -> bool:
        """Tell whether a checkpoint is in this folder: by its name, which may be a link, or by where it really lies."""
        linked = [path.resolve() for path in checkpoints(self.root).values()]
        parents = (Path(os.path.abspath(checkpoint)).parent.resolve(), checkpoint.resolve().parent)
        return self.root.resolve() in parents or checkpoint.resolve() in linked

    def _is_replaced_by_a_run(self, base: Path) -> bool:
        return base.resolve() in [path.resolve() for path in (self.root, *checkpoints(self.root).values())]

    def ends_with(self, checkpoint: Path, step: int) -> bool:
        """Tell whether `checkpoint` is the last of this folder's run."""
        return self.continues and not self._left_behind(checkpoint, step)

    def has_checkpoint(self, step: int) -> bool:
        """Tell whether this run has a checkpoint of this step."""
        name = f"checkpoint-{step}"
        return self.continues and name not in self._abandoned and self.exists(name)

    def _left_behind(self, checkpoint: Path | None, step: int) -> list[str]:
        """Return the checkpoints that are no part of this run's history."""
        own = checkpoint and checkpoint.resolve()
        found = checkpoints(self.root).items()
        return [path.name for at, path in found if not self.continues or (at >= step and path.resolve() != own)]

    def check_room(self, model_files: Sequence[str], first_step: int, last_step: int | None) -> None:
        """Refuse if anything of the user's has a name that a run between these steps may write."""
        needed = [*model_files, RUN_MARKER, _preview_name(first_step + 1), *([] if self.continues else [SAMPLES])]
        if self.exists(INDEX) or checkpoints(self.root):
            needed.append(f"{NEXT_RUN}/{_preview_name(first_step + 1)}")
        # These are a run's own, which `take_over` deletes or sets aside.
        saved = [path for path in checkpoints(self.root).values() if self.continues or self.listed(path.name)]
        for pattern in (f"{PREVIEWS}/step-*.png", f"{NEXT_RUN}/{PREVIEWS}/step-*.png", "checkpoint-*"):
            for path in self.root.glob(pattern):
                step = path.name.removesuffix(".png").rpartition("-")[2]
                if step.isdecimal() and first_step < int(step) <= (last_step or math.inf) and path not in saved:
                    needed.append(path.relative_to(self.root).as_posix())
        self.check_free(needed)

    def begin(self, checkpoint: Path | None, step: int, flags: dict[str, Any]) -> None:
        """Start the run's records, once all input is known to be good. `step` is the checkpoint's, or 0."""
        self._started = time.time()
        self._flags, self._abandoned = flags, self._left_behind(checkpoint, step)
        self._earlier_records = [] if self.continues else [name for name in self.listed() if _TRACKER_FILES in name]
        for name in self.listed(PREVIEWS):
            if not self.continues or int(name.removesuffix(".png").rpartition("-")[2]) > step:
                self._earlier_records.append(name)
        self._drop_next_run()
        self.awaits_takeover = bool(self._abandoned) or (self.exists(INDEX) and not self.continues)
        if self.awaits_takeover:
            logger.info("%s stays as it is until the first checkpoint; till then, see %s/", self.root, NEXT_RUN)
        else:
            self._claim()
        if self.continues and checkpoint and checkpoint.name.startswith(SPARE_PREFIX) and not self.awaits_takeover:
            self.rename(checkpoint.name, checkpoint.name.removeprefix(SPARE_PREFIX))
        # Steps after the checkpoint will be run again.
        kept = [line for line, record in read_log(self.root / LOG) if self.continues and record["step"] <= step]
        try:
            self.log = LogFile(self, self._record_name(LOG), b"".join(kept))
        except OSError as error:
            logger.warning("Cannot write the log: %s. Training goes on without it", error)

    def _claim(self) -> None:
        self.remove(self._earlier_records)
        self.write(RUN_MARKER, lambda path: path.write_text(json.dumps(self._flags, indent=2) + "\n"))

    def _record_name(self, name: str) -> str:
        return f"{NEXT_RUN}/{name}" if self.awaits_takeover else name

    def _drop_next_run(self) -> None:
        _claim_tail(self, f"{NEXT_RUN}/{LOG}")
        self.remove(self.listed(NEXT_RUN))

    def take_over(self) -> None:
        """Make the folder this run's alone. A replaced run's checkpoints go; those of an abandoned branch are kept."""
        with self.mutex:
            if not self.awaits_takeover:
                return
            for name in self._abandoned:
                if self.exists(name) and (self.continues or not self.remove_folder(name)):
                    self.set_aside(name)
            self.awaits_takeover = False
            self._earlier_records.append(LOG)
            self._claim()
            if self.log:
                self.log.update_list()
                self.log.name = LOG
            for name in self.listed(NEXT_RUN):
                if self.exists(name):
                    self.rename(name, name.removeprefix(f"{NEXT_RUN}/"))

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            if self.log:
                self.log.update_list()
            if self.awaits_takeover:
                self._drop_next_run()
        super().__exit__(*exception)

    def save_preview(self, step: int, samples: Image.Image) -> None:
        with self.mutex:
            self.write(self._record_name(_preview_name(step)), samples.save)

    def claim_tracker_files(self, folder: Path) -> None:
        """List the closed event files that this process wrote. Outside the run's folder nothing is ever ours."""
        for path in folder.resolve().glob(f"{_TRACKER_FILES}*.{os.getpid()}.*"):
            if path.is_relative_to(self.root.resolve()) and path.stat().st_mtime >= self._started:
                self.file_list.add({path.relative_to(self.root.resolve()).as_posix(): Entry.of(path)})

    @contextmanager
    def new_checkpoint(self, state: dict[str, Any]) -> Iterator[Path]:
        """Fill the yielded folder; it is then sealed with `state`, and becomes the checkpoint of its step."""
        name = f"checkpoint-{state['step']}"
        for spare in [] if self.awaits_takeover else list(self.root.glob(f"{SPARE_PREFIX}checkpoint-*")):
            self.remove_folder(spare.name)
        with self.staging() as staging:
            yield staging
            write_state(staging, state)
            self.commit_folder(staging, name, self.take_over)
        if self.log:
            self.log.update_list()

    def prune(self, limit: int | None) -> None:
        """Keep the newest `limit` checkpoints of ours."""
        ours = [path.name for path in checkpoints(self.root).values() if self.listed(path.name)]
        surplus = ours[:-limit] if limit else []
        if limit == 1 and surplus:
            # Writing takes room for two in any case, so until the next write the previous one is a free reserve.
            previous = surplus.pop()
            if not previous.startswith(SPARE_PREFIX):
                self.rename(previous, SPARE_PREFIX + previous)
        for name in surplus:
            self.remove_folder(name)
