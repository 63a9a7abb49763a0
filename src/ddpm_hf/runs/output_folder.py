"""Writing to a user's folder, where we delete or replace only the files that our list proves we wrote."""

import itertools
import json
import logging
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from filelock import FileLock, Timeout

from ..errors import InputError
from ..runtime.storage import checksum, files_under, sync
from .names import BOOKKEEPING, INDEX, SET_ASIDE_PREFIX

logger = logging.getLogger(__name__)

# `ours` may be replaced or deleted. `presumed` is a file from a release that kept no list: it looks like ours, and is
# set aside where ours would be deleted. `shared` is a card that we updated around its owner's text.
Standing = Literal["ours", "presumed", "shared"]


@dataclass(frozen=True)
class Entry:
    size: int
    checksum: str
    standing: Standing = "ours"

    @classmethod
    def of(cls, path: Path, standing: Standing = "ours") -> "Entry":
        return cls(path.stat().st_size, checksum(path), standing)


class FileList:
    """The files that we wrote into a folder, with their checksums, as one JSON object a line.

    An entry is added before its file lands, so a kill never leaves a file unlisted. Until the list is tidied, a name
    may therefore have several entries; the file matches one of them or none.
    """

    def __init__(self, root: Path, purpose: str) -> None:
        self.path = path = root / BOOKKEEPING / f"{purpose}.jsonl"
        self.entries: dict[str, list[Entry]] = {}
        self._is_tidy = True
        self._adopted: dict[str, Entry] = {}
        for line in path.read_bytes().splitlines() if path.is_file() else []:
            with suppress(ValueError, TypeError, KeyError, AttributeError):  # a kill may have cut a line short
                record = json.loads(line)
                name = record.pop("name")
                if _stays_inside(name):
                    self._remember(name, Entry(**record))

    def adopt(self, entries: dict[str, Entry]) -> None:
        """List files that are older than the list. This is saved with the first change, so a refusal writes nothing."""
        self._adopted = entries
        for name, entry in entries.items():
            self._remember(name, entry)

    def add(self, entries: dict[str, Entry], durable: bool = True) -> None:
        lines = [_line(name, entry) for name, entry in (*self._adopted.items(), *entries.items())]
        with self.path.open("a", encoding="ascii") as file:
            file.write("\n" + "".join(lines))
        self._adopted = {}
        if durable:
            sync(self.path)
        for name, entry in entries.items():
            self._remember(name, entry)
        self._is_tidy = False

    def settle(self, name: str) -> None:
        """Drop a name's older entries, once the newest one's file has landed."""
        del self.entries[name][:-1]

    def forget(self, name: str) -> None:
        self.entries.pop(name, None)
        self._is_tidy = False

    def match(self, name: str, path: Path) -> Entry | None:
        """Return the entry that the file at `path` still matches."""
        size = path.stat().st_size
        candidates = [entry for entry in reversed(self.entries.get(name, [])) if entry.size == size]
        digest = candidates and checksum(path)
        return next((entry for entry in candidates if entry.checksum == digest), None)

    def tidy(self, scratch: Path) -> None:
        """Write the list anew through the file `scratch`, without the entries that are past."""
        if not self._is_tidy:
            lines = [_line(name, entry) for name, entries in self.entries.items() for entry in entries]
            scratch.write_text("".join(lines), "ascii")
            sync(scratch)
            os.replace(scratch, self.path)
            self._is_tidy = True

    def _remember(self, name: str, entry: Entry) -> None:
        self.entries[name] = [*self.entries.pop(name, []), entry]  # so the names stay in the order of writing


def _line(name: str, entry: Entry) -> str:
    return json.dumps({"name": name, **asdict(entry)}) + "\n"


def _stays_inside(name: str) -> bool:
    """Tell whether a name stays inside its folder, since a list may have come with a download."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and not {"\\", ":"} & set(name)


class OutputFolder:
    """A folder that we write to, locked inside a `with` block. Names are relative to it, with forward slashes.

    A file is deleted or replaced only if the list has it, its bytes are as we wrote them, no link leads to it, and
    it is none of the job's inputs. Jobs call `check_free` before they start; whatever is in the way all the same
    when a file lands is set aside.

    Each `purpose` has its own list and lock, so samples can go into the folder of a live run. `timeout` is how
    many seconds to wait for that lock.
    """

    def __init__(self, root: str | os.PathLike, purpose: str, timeout: float = 0) -> None:
        self.root = Path(root).expanduser()
        self._inputs: set[tuple[int, int]] = set()
        self._purpose, self._timeout = purpose, timeout
        self.mutex = threading.RLock()  # checkpoints are written in the background
        self._home = self.root / BOOKKEEPING
        self._partial = self._home / f"{purpose}-partial"
        self._lock = FileLock(self._home / f"{purpose}-lock")
        self._aside: Path | None = None

    @cached_property
    def file_list(self) -> FileList:
        """The list of our files, read when first needed, and again once the lock is held."""
        return FileList(self.root, self._purpose)

    def __enter__(self) -> Self:
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"the output folder {self.root} is a file")
        self._made = [folder for folder in (self._home, *self._home.parents) if not folder.exists()]
        self._home.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=self._timeout)
        except Timeout:
            raise InputError(f"{self.root} is in use by another run or command; wait, or write elsewhere") from None
        shutil.rmtree(self._partial, ignore_errors=True)
        self.file_list = FileList(self.root, self._purpose)
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError), self.staging() as staging:  # an untidy list is as good
            self.file_list.tidy(staging / "list")
        shutil.rmtree(self._partial, ignore_errors=True)
        self._lock.release()
        if self._made and not self.file_list.path.exists():  # a job that wrote nothing leaves nothing
            with suppress(OSError):
                Path(self._lock.lock_file).unlink(missing_ok=True)
                for folder in self._made:
                    folder.rmdir()

    # What may be touched

    def exists(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def listed(self, folder: str = "") -> list[str]:
        """Return the names on the list, edited or not, in the folder or one below it."""
        with self.mutex:
            return [name for name in self.file_list.entries if not folder or name.startswith(f"{folder}/")]

    def standing(self, name: str) -> Standing | None:
        """Return how far a file is ours; None if it is not as we wrote it, or we must leave it alone."""
        path = self.root / name
        if name not in self.file_list.entries or not path.is_file() or self._obstacle(name) or self.is_input(name):
            return None
        entry = self.file_list.match(name, path)
        return entry.standing if entry else None

    def is_free(self, name: str) -> bool:
        """Tell whether we may write a file of this name."""
        return not self._obstacle(name) and (not self.exists(name) or self.standing(name) in ("ours", "presumed"))

    def check_free(self, names: Iterable[str]) -> None:
        """Refuse unless we may write files of all these names."""
        for name in names:
            if not self.is_free(name):
                why = "has been edited since we wrote it" if name in self.file_list.entries else "is not a file of ours"
                if obstacle := self._obstacle(name):
                    name, why = obstacle, "is a link" if (self.root / obstacle).is_symlink() else "is not a folder"
                why = "is an input" if self.is_input(name) else why
                raise InputError(f"this would replace {self.root / name}, which {why}; move it, or write elsewhere")

    def free_name(self, name: str) -> str:
        """Return `name`, or where that is someone else's, the first free one of name-2, name-3 and so on."""
        path = Path(name)
        numbered = (f"{path.stem}-{number}{path.suffix}" for number in itertools.count(2))
        return next(filter(self.is_free, itertools.chain([name], numbered)))

    def protect(self, inputs: Iterable[str | os.PathLike | None]) -> None:
        """Name the files that the job reads."""
        for path in filter(None, inputs):
            with suppress(OSError, ValueError):
                self._inputs.add(_identity(path))

    def is_input(self, name: str) -> bool:
        return bool(self._inputs) and (self.root / name).exists() and _identity(self.root / name) in self._inputs

    def _obstacle(self, name: str) -> str | None:
        """Return the first link on the way to `name`, or a file where that needs a folder."""
        for part in (*reversed(Path(name).parents[:-1]), Path(name)):
            path = self.root / part
            if path.is_symlink() or (part != Path(name) and path.is_file()):
                return part.as_posix()
        return None

    # Writing

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield an empty folder on the same file system, which is gone afterwards."""
        staging = self._partial / uuid.uuid4().hex[:8]
        staging.mkdir(parents=True)
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def write(self, name: str, save: Callable[[Path], object]) -> Path:
        """Write one file by calling `save(path)`, and return its path."""
        with self.staging() as staging:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            save(staging / name)
            self.commit(staging)
        return self.root / name

    def commit(
        self, staging: Path, replacing: Iterable[str] = (), merged: Collection[str] = (), durable: bool = True
    ) -> None:
        """Once all the files in `staging` are on disk, remove those of `replacing` and move the new ones in.

        A `merged` file holds all that its owner put in the one that it replaces. Weights go first and the model's
        index last, so that no file describes weights that are not there yet.
        """
        entries = self._seal(staging, durable)
        with self.mutex:
            for name in merged:
                if self.exists(name) and self.standing(name) != "ours":
                    entries[name] = Entry(entries[name].size, entries[name].checksum, "shared")
            self.remove(replacing)
            self._clear_the_way(name for name in entries if name not in merged)
            in_the_way = [name for name in entries if name not in merged and self.exists(name)]
            self._set_aside_together([name for name in in_the_way if self.standing(name) != "ours"])
            self.file_list.add(entries, durable)
            for name in sorted(entries, key=lambda name: (name == INDEX, not name.endswith(".safetensors"))):
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                self._displace(name, partial((staging / name).replace, self.root / name))
                self.file_list.settle(name)
            if durable:
                sync(self.root)

    def commit_folder(self, staging: Path, name: str, make_room: Callable[[], None]) -> None:
        """Make `staging` the folder `name` in one rename. `make_room` is called once it is safe on disk."""
        entries = self._seal(staging, True)
        sync(staging)
        with self.mutex:
            make_room()
            if self.exists(name):
                self.set_aside(name)
            self.file_list.add({f"{name}/{inner}": entry for inner, entry in entries.items()})
            staging.rename(self.root / name)
            sync(self.root)

    def _displace(self, name: str, action: Callable[[], object]) -> None:
        """Replace or delete a file. If a program has it mapped, Windows allows that only once it is moved away."""
        try:
            action()
        except PermissionError:
            if not self.exists(name):
                raise
            with self.staging() as doomed:
                (self.root / name).rename(doomed / "file")
                action()

    def _seal(self, staging: Path, durable: bool) -> dict[str, Entry]:
        files = files_under(staging)
        for path in files if durable else []:
            sync(path)
        return {path.relative_to(staging).as_posix(): Entry.of(path) for path in files}

    def rename(self, name: str, new_name: str) -> None:
        """Rename a file or a folder, with its place on the list. Whatever has the new name is set aside."""
        with self.mutex:
            self._clear_the_way([new_name])
            if self.exists(new_name):
                self.set_aside(new_name)
            moved = self.listed(name) or [name] * (name in self.file_list.entries)
            self.file_list.add({new_name + old.removeprefix(name): self.file_list.entries[old][-1] for old in moved})
            (self.root / new_name).parent.mkdir(exist_ok=True)
            (self.root / name).rename(self.root / new_name)
            self._forget(name)

    # Deleting

    def remove(self, names: Iterable[str]) -> None:
        """Delete those that are ours, and set aside those that are presumed to be. The rest stay."""
        with self.mutex:
            presumed = []
            for name in list(names):
                standing = self.standing(name)
                if standing == "presumed":
                    presumed.append(name)
                elif standing == "ours":
                    self._displace(name, partial((self.root / name).unlink, missing_ok=True))
                    self._forget(name)
            self._set_aside_together(presumed)

    def remove_folder(self, name: str) -> bool:
        """Delete our files in a folder, unless one of them was edited or there are none; returns whether it did."""
        with self.mutex:
            ours = [inner for inner in self.listed(name) if self.exists(inner)]
            if not ours or any(self.standing(inner) != "ours" for inner in ours):
                return False
            inside = [path for path in (self.root / name).rglob("*") if path.is_symlink() or not path.is_dir()]
            if len(inside) > len(ours):
                self.remove(ours)
                return True
            with self.staging() as doomed:  # it loses its name first, so no half-deleted folder is seen under it
                (self.root / name).rename(doomed / "folder")
            self._forget(name)
            return True

    def set_aside(self, name: str) -> None:
        """Keep a file or folder under a name that nothing of ours looks for."""
        path = self.root / name
        self._move_out(name, _unused(path.parent, f"-{path.name}"))

    def _clear_the_way(self, names: Iterable[str]) -> None:
        """Set aside any link that has appeared on the way to these names, so that nothing behind it is touched."""
        self._set_aside_together(sorted({obstacle for name in names if (obstacle := self._obstacle(name))}))

    def _set_aside_together(self, names: list[str]) -> None:
        """Move these into one folder for the whole job, unless a name comes up twice."""
        for name in names:
            if self._aside is None or os.path.lexists(self._aside / name):
                self._aside = _unused(self.root, "")
            (self._aside / name).parent.mkdir(parents=True, exist_ok=True)
            self._move_out(name, self._aside / name)

    def _move_out(self, name: str, target: Path) -> None:
        with self.mutex:
            (self.root / name).rename(target)
            self._forget(name)
        logger.info("Moved %s to %s", self.root / name, target)

    def _forget(self, name: str) -> None:
        """Take a file or folder that is gone off the list, and drop the folders that this has emptied."""
        for gone in [name] if name in self.file_list.entries else self.listed(name):
            self.file_list.forget(gone)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (self.root / parent).rmdir()


def _identity(path: str | os.PathLike) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _unused(parent: Path, suffix: str) -> Path:
    paths = (parent / f"{SET_ASIDE_PREFIX}{number}{suffix}" for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))
