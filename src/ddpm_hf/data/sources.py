"""Opens the data that a config names (a folder, a file, a Hub dataset or data in memory) as a `Source`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from ..config.data import DataConfig
from ..errors import InputError, flag, speaks_in_flags
from ..models.pairing import Pairing
from ..runtime.names import locate
from ..runtime.storage import cache_root
from .contents import check_not_annotations, choose_files, no_pictures
from .files import DATASET_SUFFIXES, Found, Listing, find_pictures, kind_of_file, list_folder, rows_of
from .given import GivenData
from .labels import label_items
from .pairs import ConditionFolder, find_pairing, paired
from .rows import Source
from .splits import Card, choose_splits, read_card, shared_depth, split_by_folder, split_by_name

SAVED_DATASET_FILES = {"dataset_dict.json", "state.json"}
Openers = dict[str, Callable[[], Source]]  # by split


@dataclass
class _Dataset:
    """A dataset whose splits are known, and not yet opened."""

    name: str
    location: str | None  # None for data in memory
    splits: Openers
    notes: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # grows as splits are opened
    hub_id: str | None = None

    def open(self, split: str, config: DataConfig) -> Source:
        source = self.splits[split]()
        location = f"{self.location or source.rows.identity}:{config.dataset_config_name}:{split}:{config.image_column}"
        return replace(source, name=self.name, location=location, split=split, hub_id=self.hub_id)


def open_source(
    config: DataConfig,
    need_labels: bool = False,
    prefer: Sequence[str] = ("train",),
    ignored: Sequence[str] = (),
    knows_classes: bool = False,
    given: GivenData | None = None,
    channels: int | None = None,
    pairing: Pairing | None = None,
    may_crop: bool = True,
) -> Source:
    """Open one split of the data that the config names, or of `given`.

    `prefer` lists the splits to look for when the config names none; `ignored` names files in a folder.
    With `knows_classes` the labels are used if there are any, so a choice among columns is not left open.
    `channels` and `pairing` are those of any trained model that the data is for, and so say how to read it.
    `may_crop` lets a new upscaler read pictures at their own scale.
    """
    config = replace(config, channels=config.channels or channels)
    data = _find_dataset(config, given, need_labels or knows_classes, ignored)
    split, held_out = choose_splits(list(data.splits), config.split, prefer)
    source = data.open(split, config)
    if not len(source):
        raise InputError(f"the split {split} of {source.name} is empty")
    if config.condition_dir and not source.condition_rows:
        raise InputError(f"{flag('condition_dir')} pairs files by name; for a table, use {flag('condition_column')}")
    if config.condition_column and not source.condition_rows:
        raise InputError(f"{flag('condition_column')} needs a table or a metadata file; or use {flag('condition_dir')}")
    if config.condition_column and config.condition_column == config.image_column:
        raise InputError("a picture cannot be its own condition; name two different columns")
    pairing = pairing or find_pairing(source, config, may_crop)
    source = paired(source, pairing, config)
    if need_labels and source.labels.max() < 0:
        raise InputError(f"{source.name} has no classes: they come from a label column or one folder for each")

    def open_held_out() -> Source:
        return paired(data.open(str(held_out), config), pairing, config).with_classes(source.class_names)

    notes = [f"the data has the splits {', '.join(data.splits)}; reading {split}"] * (len(data.splits) > 1)
    notes += data.notes + source.notes
    return replace(source, open_held_out=open_held_out if held_out else None, passed_over=data.passed_over, notes=notes)


def given_data(dataset: Any) -> GivenData | None:
    """Wrap a caller's `dataset` argument for `open_source`."""
    return None if dataset is None else GivenData(dataset)


def _find_dataset(config: DataConfig, given: GivenData | None, needs_labels: bool, ignored: Sequence[str]) -> _Dataset:
    name = config.train_data_dir if config.dataset_name is None else config.dataset_name
    flags = f"{flag('train_data_dir')} or {flag('dataset_name')}"
    if given:
        if name is not None:
            raise InputError(f"the pictures are given twice: as dataset, and by {flags}")
        if config.data_files:
            raise InputError(f"{flag('data_files')} has no effect on a dataset that is given")
        splits: Openers = {split: partial(given.open, split, config, needs_labels) for split in given.splits}
        return _Dataset("the given dataset", None, splits)
    if name is None:
        raise InputError(f"name the pictures with {flags}" + ("" if speaks_in_flags() else ", or pass dataset"))
    path = Path(name)
    if path.is_file():
        if not path.name.lower().endswith(DATASET_SUFFIXES):
            raise InputError(f"{name} is not a dataset file ({' '.join(DATASET_SUFFIXES)}); for pictures name a folder")
        root, listing = path.absolute().parent.resolve(), Listing([path.name])
        return _Folder(root, listing, str(root / path.name), config, needs_labels).dataset(ignored)
    if path.exists() or config.dataset_name is None:
        return _Folder(path.resolve(), list_folder(path), str(path.resolve()), config, needs_labels).dataset(ignored)
    if kind_of_file(path.name) != "other":
        raise InputError(f"the dataset {name} does not exist")
    return _hub_dataset(locate(name, "dataset")[0], config, needs_labels)


def _hub_dataset(name: str, config: DataConfig, needs_labels: bool) -> _Dataset:
    from .hub import HubDataset  # `datasets` is slow to import, and folders of pictures do without it
    from .tables import read_table

    def open_split(split: str) -> Source:
        return read_table(hub.load(split), config, needs_labels)

    hub = HubDataset(name, config)
    if config.data_files and not hub.snapshot:
        raise InputError(f"{flag('data_files')} picks among local files; a Hub dataset's files are its author's choice")
    if hub.snapshot:
        data = _Folder(hub.snapshot, list_folder(hub.snapshot), name, config, needs_labels).dataset()
        return replace(data, name=name, notes=hub.notes + data.notes, hub_id=name)
    return _Dataset(name, name, {split: partial(open_split, split) for split in hub.splits}, hub.notes, hub_id=name)


class _Folder:
    """Decides which of a folder's files are the data, and which split each belongs to."""

    def __init__(self, root: Path, listing: Listing, location: str, config: DataConfig, needs_labels: bool) -> None:
        self.root, self.listing, self.location = root, listing, location
        self.config, self.needs_labels, self.cache = config, needs_labels, cache_root(config.cache_dir)
        self.passed_over = list(listing.passed_over)
        self.notes: list[str] = []

    def dataset(self, ignored: Sequence[str] = ()) -> _Dataset:
        splits = self._splits([name for name in self.listing.files if name not in ignored])
        return _Dataset(Path(self.location).name, self.location, splits, self.notes, self.passed_over)

    def _splits(self, names: list[str]) -> Openers:
        card = read_card(self.root, names, self.config.dataset_config_name)
        if pattern := self.config.data_files:
            patterns = pattern, pattern.replace("**/", "")  # as in a shell, that also stands for no folder at all
            files = [name for name in names if any(fnmatchcase(name, each) for each in patterns)]
            if not files:
                raise InputError(f"no file in {self.location} matches {flag('data_files', pattern)}")
            card = Card(files, None, card.class_names)
        if SAVED_DATASET_FILES.intersection(names) and any(name.endswith(".arrow") for name in names):
            from .tables import load_saved, read_table

            saved = load_saved(self.root).items()
            return {split: partial(read_table, table, self.config, self.needs_labels) for split, table in saved}
        is_chosen = bool(self.config.data_files) or card.files != names or len(names) == 1
        kinds, passed_over, notes = choose_files(self.root, card.files, self.listing, self._list, is_chosen)
        self.passed_over += passed_over
        self.notes += notes
        if kinds["table"]:
            splits = card.splits or split_by_name(kinds["table"])
            return {split: partial(self._open_tables, files, card.class_names) for split, files in splits.items()}
        # Metadata also counts where a configuration's patterns do not name it.
        metadata = sorted({*kinds["metadata"], *(name for name in names if kind_of_file(name) == "metadata")})
        if not (names := sorted(kinds["picture"] + kinds["container"])):
            raise no_pictures(self.root, self.location, self.passed_over)
        splits = card.splits or ({"train": names} if kinds["picture"] else split_by_name(names))
        if list(splits) != ["train"]:
            return {split: partial(self._open_files, files, metadata) for split, files in splits.items()}
        found = self._find(names, metadata)
        inner = [item.name for item in found.items]
        splits = split_by_folder(inner, 0 if kinds["picture"] else shared_depth(inner))
        depth = shared_depth(splits["train"])  # for all splits, since a small one may hold a single class
        return {split: partial(self._open_items, found, set(files), depth) for split, files in splits.items()}

    def _list(self, names: list[str]) -> Found:
        return find_pictures(self.root, names, self.cache, self.config.channels)

    def _find(self, names: list[str], metadata: list[str]) -> Found:
        above = [name for name in metadata if any(file.startswith(name.rpartition("/")[0]) for file in names)]
        found = self._list(names + [name for name in above if name not in names])
        self.passed_over += found.passed_over
        if not found.items:
            raise no_pictures(self.root, self.location, self.passed_over)
        found.check_axes()
        return found

    def _open_files(self, names: list[str], metadata: list[str]) -> Source:
        found = self._find(names, metadata)
        inner = [item.name for item in found.items]
        return self._open_items(found, set(inner), shared_depth(inner))

    def _open_items(self, found: Found, names: set[str], depth: int) -> Source:
        notes: list[str] = []
        items = [item for item in found.items if item.name in names]
        items, partners, labels, class_names = label_items(items, found, depth, self.config, self.needs_labels, notes)
        if not self.config.data_files:
            check_not_annotations(Counter(class_names[label] for label in labels.tolist() if label >= 0))
        if self.config.condition_dir:
            partners = ConditionFolder(self.config.condition_dir, self.cache).partners(items, found.items, notes)
        if same := [item.name for item, partner in zip(items, partners) if item.row.name == partner.row.name]:
            raise InputError(
                f"{same[0]} would be its own condition. If each file holds both sides, pass "
                f"{flag('condition_from', 'left')} or right"
            )
        return Source(rows_of(items), labels, class_names, rows_of(partners) if partners else None, notes=notes)

    def _open_tables(self, names: list[str], class_names: dict[str, list[str]]) -> Source:
        from .tables import load_files, read_table

        paths = [str(self.root / name) for name in names if kind_of_file(name) == "table"]
        if not paths:
            raise InputError(f"the card of {self.location} declares a split that has no tables")
        return read_table(load_files(paths, self.cache), self.config, self.needs_labels, paths, class_names)
