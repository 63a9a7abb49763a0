"""A run's log: one JSON object a line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from .file_list import Entry
from .output_folder import OutputFolder

_LINE_START = b'{"step": '


def read_log(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each whole line of ours, with what it says. A kill or a full disk may have cut one short."""
    for line in path.read_bytes().splitlines(keepends=True) if path.is_file() else []:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int):
            yield line, record


def claim_tail(folder: OutputFolder, name: str) -> None:
    """The list follows a log only at checkpoints. After a kill, a log that only gained lines of ours is still ours."""
    if name not in folder.file_list.entries or not (folder.root / name).is_file():
        return
    content, entry = (folder.root / name).read_bytes(), folder.file_list.entries[name][-1]
    tail = content[entry.size :].splitlines()
    is_ours = all(line.startswith(_LINE_START) or _LINE_START.startswith(line) for line in tail)
    if tail and is_ours and xxhash.xxh3_128_hexdigest(content[: entry.size]) == entry.checksum:
        folder.file_list.add({name: Entry(len(content), xxhash.xxh3_128_hexdigest(content), entry.standing)})


class LogFile:
    """It hashes what it writes, and not what is in the file, so a line that the user adds counts as an edit."""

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
