"""Opening the data that a config names: a folder, a file or a Hub dataset, as a `Source`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError, flag, speaks_in_flags
from ..images.decoding import diagnose, sniff
from ..runtime.storage import cache_root
from .config import DataConfig
from .files import Found, Item, find_pictures
from .folders import METADATA_FILES, kind_of_file, shared_depth
from .labelling import label_items
from .pairs import ConditionFolder
from .places import Place, find_place
from .rows import FileRows, Source, number_labels
from .splits import Splits, choose_configuration, choose_splits, declared_splits, split_by_folder, split_by_name

if TYPE_CHECKING:
    from .given import GivenData

SAVED_DATASET_FILES = {"dataset_dict.json", "state.json"}
Openers = dict[str, Callable[[], Source]]  # by split


def open_source(
    config: DataConfig,
    need_labels: bool = False,
    prefer: Sequence[str] = ("train",),
    ignored: Sequence[str] = (),
    knows_classes: bool = False,
    given: "GivenData | None" = None,
) -> Source:
    """`prefer` lists the splits to look for when the config names none; `ignored` names files in a folder.

    With `knows_classes` the labels are used if there are any, so a choice among columns is not left open.
    `given` takes the place of a location in the config.
    """
    wants_labels = need_labels or knows_classes
    is_named = config.train_data_dir is not None or config.dataset_name is not None
    locations = f"{flag('train_data_dir')} or {flag('dataset_name')}"
    if given and is_named:
        raise InputError(f"the pictures are given twice: as dataset, and by {locations}")
    if not given and not is_named:
        raise InputError(f"name the pictures with {locations}" + ("" if speaks_in_flags() else ", or pass dataset"))
    opener, openers = None, Openers()
    if given:
        openers = {split: partial(given.open, split, config, wants_labels) for split in given.splits}
    else:
        opener = _Opener(find_place(config), config, wants_labels)
        openers = opener.splits(ignored)
    split, held_out = choose_splits(list(openers), config.split, prefer)
    source = openers[split]()
    if not len(source):
        raise InputError(f"the split {split} of {source.name} is empty")
    if config.condition_dir and not source.conditions:
        raise InputError(f"{flag('condition_dir')} pairs files by name; for a table, use {flag('condition_column')}")
    if config.condition_column and not source.conditions:
        raise InputError(f"{flag('condition_column')} needs a table; for files, use {flag('condition_dir')}")
    if need_labels and not source.class_names:
        raise InputError(f"{source.name} has no classes: they come from a label column or one folder for each")
    notes = [f"the data has the splits {', '.join(openers)}; reading {split}"] * (len(openers) > 1)
    return replace(
        source,
        open_held_out=(lambda: openers[held_out]().with_classes(source.class_names)) if held_out else None,
        passed_over=opener.passed_over if opener else [],
        notes=notes + (opener.notes if opener else []) + source.notes,
    )


def given_data(dataset: Any) -> "GivenData | None":
    """A caller's `dataset` argument, for `open_source`. `datasets` is imported only if there is one."""
    if dataset is None:
        return None
    from .given import GivenData

    return GivenData(dataset)


class _Opener:
    def __init__(self, place: Place, config: DataConfig, needs_labels: bool) -> None:
        self.place, self.config, self.needs_labels = place, config, needs_labels
        self.cache = cache_root(config.cache_dir)
        self.passed_over = list(place.listing.passed_over)
        self.notes: list[str] = []

    def splits(self, ignored: Sequence[str]) -> Openers:
        names, card = [name for name in self.place.listing.files if name not in ignored], self.place.card()
        configuration = choose_configuration(card, self.config.dataset_config_name)
        if SAVED_DATASET_FILES.intersection(names) and any(name.endswith(".arrow") for name in names):
            from .tables import load_saved

            saved = load_saved(self.place.fetch(names))
            return {split: partial(self._of_table, split, table, [], {}) for split, table in saved.items()}
        # Metadata also counts where a configuration's patterns do not name it.
        metadata = {name for name in names if name.endswith(METADATA_FILES) and kind_of_file(name) == "metadata"}
        declared = None
        if configuration:
            names, declared = declared_splits(configuration, names)
        kinds = self._by_kind(names)
        metadata.update(kinds["metadata"])
        if kinds["table"]:
            files = declared or split_by_name(kinds["table"])
            class_names = _declared_classes(card, configuration)
            return {split: partial(self._of_tables, split, names, class_names) for split, names in files.items()}
        names = sorted(kinds["picture"] + kinds["container"])
        if not names:
            raise self._no_pictures()
        if declared is None and not kinds["picture"]:
            declared = split_by_name(names)
        elif declared is None and self.place.hub_id:
            declared = split_by_folder(names, shared_depth(names))
        if declared and (len(declared) > 1 or "train" not in declared):
            return {split: partial(self._of_files, split, files, metadata) for split, files in declared.items()}
        return self._by_folder(names, metadata, is_packed=not kinds["picture"])

    def _by_kind(self, names: list[str]) -> dict[str, list[str]]:
        """A stray table or archive among pictures is not the data, nor are our samples beside other data."""
        kinds = defaultdict(list)
        for name in names:
            kinds[kind_of_file(name)].append(name)
        if not self.place.hub_id:
            root = self.place.fetch([])
            sniffed = {name for name in kinds["other"] if sniff(str(root / name))}
            kinds["picture"] += sniffed
            kinds["other"] = [name for name in kinds["other"] if name not in sniffed]
        samples = self.place.listing.samples
        if samples and any(kinds[kind] for kind in ("picture", "table", "container")):
            self.notes.append(f"{len(samples):,} files that ddpm-hf wrote are left out, such as {samples[0]}")
        else:
            for name in samples:
                kinds[kind_of_file(name)].append(name)
        pictures, tables, containers = (len(kinds[kind]) for kind in ("picture", "table", "container"))
        if tables >= max(1, pictures):
            unread = kinds.pop("picture") + kinds.pop("container")
        else:
            unread = kinds.pop("table") + (
                kinds.pop("container") if containers < pictures and not self.place.hub_id else []
            )
        if unread:
            self.notes.append(
                f"{len(unread):,} other data files are not read, such as {unread[0]}; name them on their own"
            )
        self.passed_over += kinds["other"] + kinds["junk"] + unread
        return kinds

    def _no_pictures(self) -> InputError:
        others = f" among its {len(self.passed_over):,} files" if self.passed_over else ""
        for name in [] if self.place.hub_id else self.passed_over[:100]:
            path = self.place.fetch([]) / name
            with suppress(OSError):
                if path.stat().st_size and (why := diagnose(path)):
                    others += f". {name}: {why}"
                    break
        return InputError(f"{self.place.hub_id or self.place.location} holds no pictures{others}")

    def _find(self, names: list[str], metadata: set[str]) -> Found:
        above = [name for name in sorted(metadata) if any(file.startswith(name.rpartition("/")[0]) for file in names)]
        names = names + [name for name in above if name not in names]
        found = find_pictures(self.place.fetch(names), names, self.cache) if names else Found()
        self.passed_over += found.passed_over
        if not found.items:
            raise self._no_pictures()
        return found

    def _by_folder(self, names: list[str], metadata: set[str], is_packed: bool) -> Openers:
        found = self._find(names, metadata)
        inner = [item.name for item in found.items]
        splits: Splits = split_by_folder(inner, shared_depth(inner) if is_packed else 0)
        members = {split: set(files) for split, files in splits.items()}
        depth = shared_depth(splits["train"])  # for all splits, since a small one may hold a single class
        return {
            split: partial(self._of_items, split, [item for item in found.items if item.name in files], found, depth)
            for split, files in members.items()
        }

    def _of_files(self, split: str, names: list[str], metadata: set[str]) -> Source:
        found = self._find(names, metadata)
        return self._of_items(split, found.items, found, shared_depth([item.name for item in found.items]))

    def _of_items(self, split: str, items: list[Item], found: Found, depth: int) -> Source:
        notes: list[str] = []
        items, labels, names = label_items(items, found, depth, self.config, self.needs_labels, notes)
        rows = FileRows([item.row for item in items], [item.path for item in items])
        conditions = None
        if self.config.condition_dir:
            folder = ConditionFolder(self.config.condition_dir, self.cache)
            conditions = folder.partners(items)
            notes += folder.notes(found.items)
        source = self._source(split, rows, number_labels(labels, names), names)
        return replace(source, notes=notes, condition_rows=conditions)

    def _of_tables(self, split: str, names: list[str], class_names: dict[str, list[str]]) -> Source:
        from .tables import load_files

        names = [name for name in names if kind_of_file(name) == "table"]
        if not names:
            raise InputError(f"the split {split} of {self.place.name} has no files")
        root: Path = self.place.fetch(names)
        paths = [str(root / name) for name in names]
        return self._of_table(split, load_files(paths, self.cache), paths, class_names)

    def _of_table(self, split: str, table: Any, paths: list[str], class_names: dict[str, list[str]]) -> Source:
        from .tables import condition_rows, read_table

        source = self._source(split, *read_table(table, paths, self.config, self.needs_labels, class_names))
        return replace(source, condition_rows=condition_rows(table, paths, self.config))

    def _source(self, split: str, rows: Any, labels: Any, class_names: list[str]) -> Source:
        place, config = self.place, self.config
        location = f"{place.location}:{config.dataset_config_name}:{split}:{config.image_column}"
        return Source(place.name, location, split, rows, labels, class_names, place.hub_id)


def _declared_classes(card: dict[str, Any], configuration: dict[str, Any] | None) -> dict[str, list[str]]:
    """The names that a dataset's card gives to the numbers in its label columns."""
    infos, wanted = card.get("dataset_info") or [], (configuration or {}).get("config_name", "default")
    declared = {}
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        for info in infos if isinstance(infos, list) else [infos]:
            for feature in info["features"] if info.get("config_name", wanted) == wanted else []:
                if isinstance(kind := feature.get("dtype"), dict) and "class_label" in kind:
                    names = kind["class_label"]["names"]
                    ordered = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
                    declared[feature["name"]] = [str(name) for name in ordered]
    return declared
