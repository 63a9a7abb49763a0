"""Decides which of a folder's files are its data. Where that would leave out more than strays, it asks."""

import mimetypes
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..errors import InputError, flag
from ..images.decoding import diagnose, sniff
from .files import Found, Listing, kind_of_file

# Figures, covers and the like are at most so many pictures, or this share of the data, and always under half of it.
MOST_STRAYS = 10
STRAY_SHARE = 0.1
LEAST_UNREAD_BYTES = 2**14
# Files that are known to hold no pictures, beside text, sound and video.
_NO_PICTURES = re.compile(
    r"(?:^|/)(?:\.|LICEN[SC]E|README)[^/]*$|\.(?:jsonl?|ya?ml|toml|log|ipynb|pdf|docx?|xlsx?|db|safetensors|ckpt|pth)$",
    re.IGNORECASE,
)
_ANNOTATIONS = re.compile(
    r"(?i)masks?|labels?|annotations?|segs?|segmentations?|trimaps?|gt|ground.?truths?|depths?|targets?"
)


def choose_files(
    root: Path, names: list[str], listing: Listing, find: Callable[[list[str]], Found], is_chosen: bool
) -> tuple[dict[str, list[str]], list[str], list[str]]:
    """Return the files to read by kind, those that are passed over, and notes.

    `find` lists the pictures in some files. `is_chosen` says that the user or a card has picked `names`.
    """
    kinds, notes = defaultdict(list), []
    for name in names:
        kind = kind_of_file(name)
        kinds["picture" if kind == "other" and sniff(str(root / name)) else kind].append(name)
    if listing.samples and any(kinds[kind] for kind in ("picture", "table", "container")):
        notes.append(f"{len(listing.samples):,} files that ddpm-hf wrote are left out, such as {listing.samples[0]}")
    else:
        for name in listing.samples:
            kinds[kind_of_file(name)].append(name)
    unread = [name for kind in _stray_kinds(root, kinds, find, is_chosen) for name in kinds.pop(kind)]
    if unread:
        notes.append(f"{len(unread):,} other data files are not read, such as {unread[0]}; see {flag('data_files')}")
    if not is_chosen:
        _check_unknown(root, kinds["picture"] + kinds["table"] + kinds["container"], kinds["other"])
    return kinds, kinds["other"] + kinds["junk"] + unread, notes


def _stray_kinds(
    root: Path, kinds: dict[str, list[str]], find: Callable[[list[str]], Found], is_chosen: bool
) -> list[str]:
    """Return the kinds of file to leave out. Of pictures, containers and tables, the kind with most is the data."""
    present = [kind for kind in ("picture", "container", "table") if kinds[kind]]
    if len(present) < 2 or (is_chosen and "table" not in present):
        return []
    counts = {"picture": len(kinds["picture"]), "container": 0, "table": 0}
    loose = {posixpath.basename(name) for name in kinds["picture"]}
    for name in kinds["container"]:
        with suppress(InputError):  # a damaged one holds none, and is named as not read
            # An archive that was unpacked in place adds nothing.
            counts["container"] += sum(posixpath.basename(item.name) not in loose for item in find([name]).items)
    if kinds["table"]:
        from .tables import count_pictures

        counts["table"] = sum(count_pictures(root / name) for name in kinds["table"])
    # A pointer in a table's place is taken for the data, so that it is reported.
    if kinds["table"] and not counts["table"] and diagnose(root / kinds["table"][0]):
        return [kind for kind in present if kind != "table"]
    main, *others = sorted(present, key=lambda kind: -counts[kind])
    for kind in others:
        if counts[kind] > min(counts[main] / 2, max(MOST_STRAYS, STRAY_SHARE * counts[main])):
            readings = (f"{counts[each]:,} in {each} files such as {kinds[each][0]}" for each in (main, kind))
            raise InputError(
                f"{root} holds two sets of pictures: {', and '.join(readings)}. Say which files are the data, as with "
                f"{_pattern_for(kinds[main][0])} or {_pattern_for(kinds[kind][0])}"
            )
    return others


def _check_unknown(root: Path, read: list[str], others: list[str]) -> None:
    """Refuse if most of a folder's bytes are in files that may hold pictures, and that we cannot read."""
    stems = {name.rpartition(".")[0] for name in read} | {*read} if others else set()
    unknown = [
        name
        for name in others
        if not _NO_PICTURES.search(name)
        and not (mimetypes.guess_type(name)[0] or "").startswith(("text/", "audio/", "video/"))
        and name.rpartition(".")[0] not in stems  # such as a camera's raw file, or a picture's own notes
    ]
    if read and unknown and (size := _size(root, unknown)) > LEAST_UNREAD_BYTES and size > _size(root, read):
        largest = max(unknown, key=lambda name: _size(root, [name]))
        raise InputError(
            f"most of {root} is in files that cannot be read as pictures, such as {largest}. If those are the data, "
            f"{HOW_TO_CONVERT}. If files such as {read[0]} are the data, pass {_pattern_for(read[0])}"
        )


HOW_TO_CONVERT = "save them as PNG files or as an .npz array of shape (N, H, W, C)"


def no_pictures(root: Path, location: str, passed_over: list[str]) -> InputError:
    """Return the error for a folder without pictures, which names a file and the way out."""
    if not passed_over:
        return InputError(f"{location} holds no pictures")
    start = f"{location} holds no pictures among its {len(passed_over):,} files"
    for name in passed_over[:100]:
        if "data_batch" in name:
            return InputError(
                f"{start}. {name} is a pickle, as CIFAR's own batches are, and none is ever loaded. Use "
                f"{flag('dataset_name', 'uoft-cs/cifar10')}, or {HOW_TO_CONVERT}"
            )
        with suppress(OSError):
            if (root / name).stat().st_size and (why := diagnose(root / name)):
                return InputError(f"{start}. {name}: {why}")
    return InputError(f"{start}, such as {passed_over[0]}. If those hold the pictures, {HOW_TO_CONVERT}")


def check_not_annotations(counts: dict[str, int]) -> None:
    """Refuse classes such as `images` and `masks` of one size, where one is likely to describe the other."""
    for name, count in counts.items():
        others = [other for other in counts if counts[other] == count and not _ANNOTATIONS.fullmatch(other)]
        if count and others and len(counts) <= 4 and _ANNOTATIONS.fullmatch(name):
            raise InputError(
                f"{name} holds as many pictures as {others[0]}. If they describe those, pass "
                f"{flag('data_files', f'**/{others[0]}*')} or name that folder or file alone. If both are to be "
                f"learnt, pass {flag('data_files', '**')}"
            )


def _pattern_for(name: str) -> str:
    return flag("data_files", f"**/*{posixpath.splitext(name)[1]}")


def _size(root: Path, names: list[str]) -> int:
    return sum(path.stat().st_size for name in names if (path := root / name).exists())
