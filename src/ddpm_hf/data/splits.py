"""Which files belong to which split. Names make splits only when every file has one, so none can drop out."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from ..errors import InputError, flag

TRAIN_SPLITS = ("train", "training")
HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test", "testing")
SPLIT_NAMES = frozenset({*TRAIN_SPLITS, *HELD_OUT_SPLITS})
_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}\b.*")  # as `datasets` pushes them

Splits = dict[str, list[str]]


def _grouped(names: Sequence[str], splits: Sequence[str]) -> Splits:
    groups: Splits = {}
    for name, split in zip(names, splits):
        groups.setdefault("train" if split in TRAIN_SPLITS else split, []).append(name)
    return groups


def split_by_folder(names: Sequence[str], depth: int = 0) -> Splits:
    """Only `train` beside `test` or `val`, with nothing else at that depth, is plainly a set of splits."""
    folders = [name.split("/", depth + 1)[depth].lower() for name in names]
    found = set(folders)
    is_plain = found <= SPLIT_NAMES and len(found) > 1 and len(found.intersection(TRAIN_SPLITS)) == 1
    return _grouped(names, folders) if is_plain else {"train": list(names)}


def split_words(name: str) -> frozenset[str]:
    return SPLIT_NAMES.intersection(re.split(r"[^a-z]+", name.lower()))


def split_by_name(names: Sequence[str]) -> Splits:
    """For tables, archives and arrays, such as `mnist_train.parquet` or `data/test-00000-of-00001.parquet`."""
    shards = [_SHARD.fullmatch(name) for name in names]
    if all(shards) and any(shard and shard[1] in SPLIT_NAMES for shard in shards):
        return _grouped(names, [shard[1] for shard in shards if shard])
    words = [split_words(name) for name in names]
    if all(len(found) == 1 for found in words):
        groups = _grouped(names, [min(found) for found in words])
        if "train" in groups or len(groups) == 1:
            return groups
    return {"train": list(names)}


def choose_splits(names: Sequence[str], asked: str | None, prefer: Sequence[str]) -> tuple[str, str | None]:
    """The split to read, and the one to measure held-out loss on."""
    split = asked or next((name for name in prefer if name in names), names[0] if len(names) == 1 else None)
    if split not in names:
        problem = f"there is no split {asked!r}" if asked else "there is no train split"
        raise InputError(f"{problem}; choose one of {', '.join(names)} with {flag('split')}")
    return str(split), next((name for name in HELD_OUT_SPLITS if name in names and name != split), None)


def choose_configuration(card: dict[str, Any], asked: str | None) -> dict[str, Any] | None:
    """One of the `configs` that a dataset's card declares."""
    configs = {str(config.get("config_name")): config for config in card.get("configs") or []}
    defaults = [
        name for name, config in configs.items() if config.get("default") or name == "default" or len(configs) == 1
    ]
    if asked in configs or (asked is None and defaults):
        return configs[asked or defaults[0]]
    if configs:
        raise InputError(f"choose one of {', '.join(configs)} with {flag('dataset_config_name')}")
    if asked not in (None, "default"):
        raise InputError(f"{flag('dataset_config_name')} has no effect: this data declares no configurations")
    return None


def declared_splits(configuration: dict[str, Any], names: Sequence[str]) -> tuple[list[str], Splits | None]:
    """A configuration's files, and its splits if it names them."""
    folder = f"{configuration['data_dir'].strip('/')}/" if configuration.get("data_dir") else ""

    def matching(patterns: str | list[str]) -> list[str]:
        listed = [
            folder + pattern.removeprefix("./") for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        ]
        listed += [pattern.replace("**/", "") for pattern in listed]  # which stands for no folder too
        return [name for name in names if any(fnmatchcase(name, pattern) for pattern in listed)]

    files = configuration.get("data_files") or "*"
    if isinstance(files, str) or isinstance(files[0], str):
        return matching(files), None
    splits = {str(entry["split"]): matching(entry["path"]) for entry in files}
    return sorted({name for found in splits.values() for name in found}), splits
