"""Reads zips and tars in place. No member is ever written under a name of its own."""

import io
import os
import shutil
import struct
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import xxhash
from filelock import FileLock

from ..errors import InputError, first_line, flag
from ..images.decoding import diagnose
from ..runtime.storage import new_cache_folder
from .rows import stamp_files

MAX_MEMBERS = 2_000_000
MAX_MEMBER_BYTES, MAX_STACK_BYTES, MAX_TOTAL_BYTES = 2 * 10**9, 100 * 10**9, 2 * 10**12
# Larger members are streamed, so that what is no picture is refused from its first bytes.
MAX_BYTES_IN_MEMORY = 2**25
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
TIFF_SUFFIXES = (".tif", ".tiff")
UNZIP_ERRORS = (zipfile.BadZipFile, zlib.error)  # from a damaged member


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Turn any error into one that names the file, and the true cause if the file is not what its name says."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # zipfile, tarfile, NumPy, Arrow and the compressors each raise their own
        cause = diagnose(path) or first_line(error.__cause__ or error)
        raise InputError(f"cannot read {path}: {cause}") from error


class _Limits:
    def __init__(self, path: str) -> None:
        self.path, self.members, self.bytes = path, 0, 0

    def add(self, name: str, size: int, members: int = 1) -> None:
        self.members += members
        self.bytes += size
        largest = MAX_STACK_BYTES if name.lower().endswith((".npy", *TIFF_SUFFIXES)) else MAX_MEMBER_BYTES
        if self.members > MAX_MEMBERS:
            raise InputError(f"{self.path} has more than the limit of {MAX_MEMBERS:,} members")
        if size > largest:
            raise InputError(f"{name} in {self.path} unpacks to more than the limit of {largest // 10**9} GB")
        if self.bytes > MAX_TOTAL_BYTES:
            raise InputError(f"{self.path} unpacks to more than the limit of {MAX_TOTAL_BYTES // 10**12} TB")


class Archive:
    """A zip or a tar. `members` maps each file's name to its entry: sorted for a zip, and as stored for a tar."""

    def __init__(self, path: str, cache: Path) -> None:
        self.path, self.is_tar = path, path.lower().endswith(TAR_SUFFIXES)
        self._cache = cache / "unpacked" / xxhash.xxh3_64_hexdigest(os.fsencode(path))
        self._mutex = threading.Lock()
        self._zip: zipfile.ZipFile | None = None
        self._plain_tar = path
        self.members: dict[str, Any] = {}
        with reading(path):
            entries = self._list_tar() if self.is_tar else self._list_zip()
            for name, entry in entries:
                name = name.replace("\\", "/").removeprefix("./").lstrip("/")
                while name in self.members:  # an archive may hold a name twice, and both are data
                    name = "{} (again){}".format(*os.path.splitext(name))
                self.members[name] = entry

    def _list_zip(self) -> list[tuple[str, Any]]:
        limits = _Limits(self.path)
        with open(self.path, "rb") as file:  # its last record has the count, which spares parsing too many
            file.seek(max(0, os.path.getsize(self.path) - 2**16 - 98))
            record = file.read().rpartition(b"PK\x06\x06")[2]
        if record.startswith(struct.pack("<Q", 44)):
            _Limits(self.path).add("", 0, struct.unpack_from("<Q", record, 28)[0])
        self._zip = zipfile.ZipFile(self.path)
        entries = [(_zip_name(entry), entry) for entry in self._zip.infolist() if not entry.is_dir()]
        for name, entry in entries:
            limits.add(name, entry.file_size)
            if entry.flag_bits & 1:
                raise InputError(f"{self.path} has a password; unpack it first")
        return sorted(entries, key=lambda pair: pair[0])

    def _list_tar(self) -> list[tuple[str, Any]]:
        if not self.path.lower().endswith(".tar"):  # a compressed one cannot be read out of order
            self._plain_tar = self._cached("whole", 0, self._decompress)
        with _open_whole(self._plain_tar, "r:") as tar:
            entries = {entry.name: entry for entry in _checked(tar, self.path)}
            listed = [entry for entry in tar.getmembers() if entry.isfile() or entry.islnk()]
        return [(entry.name, entries.get(entry.linkname, entry) if entry.islnk() else entry) for entry in listed]

    def _decompress(self, target: IO[bytes]) -> None:
        with _open_whole(self.path, "r|*") as packed, tarfile.open(fileobj=target, mode="w") as plain:
            for entry in _checked(packed, self.path):
                plain.addfile(entry, packed.extractfile(entry) if entry.isfile() else None)

    def size(self, name: str) -> int:
        return self.members[name].size if self.is_tar else self.members[name].file_size

    def open(self, name: str) -> IO[bytes]:
        entry = self.members[name]
        if self.size(name) > MAX_BYTES_IN_MEMORY:
            return self._zip.open(entry) if self._zip else tarfile.open(self._plain_tar).extractfile(entry)  # type: ignore[return-value]
        if self._zip:
            with self._mutex:
                return io.BytesIO(self._zip.read(entry))
        with open(self._plain_tar, "rb") as file:
            file.seek(entry.offset_data)
            return io.BytesIO(file.read(entry.size))

    def read(self, name: str) -> bytes:
        return self.open(name).read()

    def unpack(self, name: str) -> str:
        """Copy a member into the cache and return its path, for a stack whose pages are read out of order."""
        key = xxhash.xxh3_64_hexdigest(os.fsencode(name))
        return self._cached(key, self.size(name), lambda target: shutil.copyfileobj(self.open(name), target))

    def _cached(self, key: str, size: int, fill: Any) -> str:
        folder, stamp = self._cache / key, stamp_files([self.path])
        self._cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (folder / stamp).exists():
                if size > shutil.disk_usage(self._cache).free:
                    raise InputError(f"{self.path} unpacks to {size / 1e9:.1f} GB; choose another {flag('cache_dir')}")
                with new_cache_folder(folder) as staging, (staging / stamp).open("wb") as target:
                    fill(target)
        return str(folder / stamp)


def _open_whole(path: str, mode: Any) -> tarfile.TarFile:
    """Open a tar that raises if it is cut short or damaged, where `tarfile` would just list fewer members."""

    class Header(tarfile.TarInfo):
        has_ended = False  # whether the last block was one of the zeros that end a tar

        @classmethod
        def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
            had_ended, cls.has_ended = cls.has_ended, False
            try:
                return super().fromtarfile(tar)
            except tarfile.HeaderError as error:
                cls.has_ended = str(error) == "end of file header"
                if cls.has_ended or (had_ended and str(error) == "empty header"):
                    raise
                raise ValueError(f"it is cut short or damaged after {len(tar.members):,} files") from None  # type: ignore[attr-defined]

    return tarfile.open(path, mode, tarinfo=Header, ignore_zeros=True)  # tars may have been joined end to end


def _checked(tar: tarfile.TarFile, path: str) -> Iterator[tarfile.TarInfo]:
    limits = _Limits(path)
    for entry in tar:
        limits.add(entry.name, entry.size)
        yield entry


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Decode a member's name. macOS and Linux write UTF-8 without the flag that says so."""
    if entry.flag_bits & 0x800 or entry.filename.isascii():
        return entry.filename
    try:
        return entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename
