"""Assigns local files to splits. Names make splits only when every file has one, so none can drop out."""

import glob
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, flag
from .archives import reading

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


def shared_start(texts: Sequence[str]) -> str:
    """Return the longest text that all begin with."""
    return "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], zip(min(texts), max(texts))))


def shared_depth(names: Sequence[str]) -> int:
    """Count the leading folders that all the names share."""
    return shared_start(names).count("/")


def split_by_folder(names: Sequence[str], depth: int = 0) -> Splits:
    """Split by the folders at `depth`, if they are `train` beside `test` or `val` and nothing else."""
    folders = [name.split("/", depth + 1)[depth].lower() for name in names]
    found = set(folders)
    is_plain = found <= SPLIT_NAMES and len(found) > 1 and len(found.intersection(TRAIN_SPLITS)) == 1
    return _grouped(names, folders) if is_plain else {"train": list(names)}


def split_words(name: str) -> frozenset[str]:
    return SPLIT_NAMES.intersection(re.split(r"[^a-z]+", name.lower()))


def split_by_name(names: Sequence[str]) -> Splits:
    """Split tables, archives and arrays by names such as `mnist_train.zip` or `test-00000-of-00001.parquet`."""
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
    """Choose the split to read, and the one to measure held-out loss on."""
    split = asked or next((name for name in prefer if name in names), names[0] if len(names) == 1 else None)
    if split not in names:
        problem = f"there is no split {asked!r}" if asked else "there is no train split"
        raise InputError(f"{problem}; choose one of {', '.join(names)} with {flag('split')}")
    return str(split), next((name for name in HELD_OUT_SPLITS if name in names and name != split), None)


class Card(NamedTuple):
    """What a folder's README declares for one configuration."""

    files: list[str]
    splits: Splits | None
    class_names: dict[str, list[str]]  # by column


def read_card(root: Path, names: list[str], asked: str | None) -> Card:
    """Read the dataset card among a folder's `names`. Without one, all of the files are data."""
    text = (root / "README.md").read_text("utf-8-sig", "replace") if "README.md" in names else ""
    if not re.match(r"(?s)\s*---.*\b(configs|dataset_info)\W{1,2}\s.*---", text):
        if asked not in (None, "default"):
            raise InputError(f"{flag('dataset_config_name')} has no effect: this data declares no configurations")
        return Card(names, None, {})
    from datasets import ClassLabel
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    with reading(str(root / "README.md")):
        card = DatasetCard(text).data
        configs = MetadataConfigs.from_dataset_card_data(card) or MetadataConfigs(default={})
        if (name := asked or configs.get_default_config_name()) not in configs:
            raise InputError(f"choose one of {', '.join(configs)} with {flag('dataset_config_name')}")
        infos = DatasetInfosDict.from_dataset_card_data(card)
        features = getattr(infos.get(name) or infos.get("default"), "features", None) or {}
        class_names = {column: kind.names for column, kind in features.items() if isinstance(kind, ClassLabel)}
        return Card(*_declared_files(root, names, configs[name]), class_names)


def _declared_files(root: Path, names: list[str], configuration: dict[str, Any]) -> tuple[list[str], Splits | None]:
    """Match a configuration's patterns as `datasets` does. Return its files, and its splits if it names them."""
    from datasets.data_files import resolve_pattern, sanitize_patterns

    if not configuration.keys() & {"data_files", "data_dir"}:
        return names, None
    declared, splits = configuration.get("data_files") or "**", {}
    base = glob.escape((root / configuration.get("data_dir", "").strip("/")).as_posix())
    for split, patterns in sanitize_patterns(declared).items():
        matched = set[Path]()
        for pattern in patterns:
            # As in `datasets`, only a pattern with wildcards may match nothing.
            with suppress(FileNotFoundError) if glob.has_magic(pattern) else nullcontext():
                matched.update(map(Path, resolve_pattern(f"{base}/{pattern.removeprefix('./')}", base)))
        splits[split] = [name for name in names if root / name in matched]
    return sorted(set().union(*splits.values())), splits if isinstance(declared[0], dict) else None
