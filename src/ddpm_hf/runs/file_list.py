"""The list of the files that we wrote into a folder, with enough to tell that one has been edited since."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from ..runtime.storage import checksum, sync
from .names import BOOKKEEPING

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
    """One JSON object a line. An entry is added before its file lands, so a kill never leaves a file unlisted.

    Until the list is tidied, a name may therefore have several entries; the file matches one of them or none.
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
        """Files older than the list. They are written with the first change, so that a refusal changes nothing."""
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
        """The newest entry's file has landed."""
        del self.entries[name][:-1]

    def forget(self, name: str) -> None:
        self.entries.pop(name, None)
        self._is_tidy = False

    def match(self, name: str, path: Path) -> Entry | None:
        """The entry that the file at `path` is still the same as."""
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
    """A list may have come with a download."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and not {"\\", ":"} & set(name)
