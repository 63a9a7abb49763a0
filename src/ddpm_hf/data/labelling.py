"""Which of the listed pictures are meant, and the class of each."""

from collections import Counter

from ..errors import InputError, flag
from .config import DataConfig
from .files import Found, Item
from .metadata import FILE_NAME, Record, pick_column, pick_labels, plain_name, read_metadata, sort_labels


def label_items(
    items: list[Item], found: Found, depth: int, config: DataConfig, needed: bool, notes: list[str]
) -> tuple[list[Item], list[str | None], list[str]]:
    """The pictures, their classes and the classes' names: from any metadata, or else from the folders at `depth`."""
    try:
        records = _records(items, found, needed or bool(config.label_column), notes)
    except InputError as error:
        if needed or config.label_column or config.image_column:
            raise
        notes.append(f"the metadata is not used: {error}")
        records = None
    meant = _choose_column(items, records, config.image_column)
    items, records = [items[index] for index in meant], records and [records[index] for index in meant]
    if config.label_column and not records:
        raise InputError(f"{flag('label_column')} has no effect: these pictures have no metadata.jsonl or metadata.csv")
    if labels := records and pick_labels(records, config.label_column, needed):
        if None in labels:
            notes.append(f"{labels.count(None):,} pictures have no label, such as {items[labels.index(None)].name}")
        return items, labels, sort_labels({label for label in labels if label})
    parts = (item.name.split("/")[depth:] for item in items)
    classes = [plain_name(part[0]) if len(part) > 1 else None for part in parts]
    return items, classes, sorted({name for name in classes if name})


def _records(items: list[Item], found: Found, is_strict: bool, notes: list[str]) -> list[Record] | None:
    by_name: dict[str, Record] = {}
    for name, read in found.metadata:
        for picture, record in read_metadata(name, read()):
            if by_name.setdefault(picture, record) != record:
                raise InputError(f"{name} has two rows for {picture} that differ")
    present = {plain_name(item.name) for item in found.items} if by_name else set()
    if missing := sorted(by_name.keys() - present):
        problem = f"the metadata names {len(missing):,} pictures that are not there, such as {missing[0]}"
        # Rows for deleted pictures do no harm, but beside pictures that have no row they are misspellings.
        if is_strict and present - by_name.keys():
            raise InputError(problem)
        notes.append(problem)
    if not by_name and not any(item.record for item in items):
        return None
    return [by_name.get(plain_name(item.name)) or (item.record() if item.record else {}) for item in items]


def _choose_column(items: list[Item], records: list[Record] | None, asked: str | None) -> range | list[int]:
    """Metadata and WebDataset can give each example several pictures, such as a photograph and its mask."""
    roles = [record.get(FILE_NAME) for record in records] if records else []
    if not any(roles):
        roles = [item.field for item in items]
        keys = Counter((item.path, item.name[: -len(item.field)]) for item in items if item.field and not item.row.page)
        if not asked and not (keys and min(keys.values()) == len(set(roles)) > 1):
            return range(len(items))  # shards may mix suffixes
    columns = sorted({role for role in roles if role})
    if asked and not columns:
        raise InputError(f"{flag('image_column')} has no effect: these pictures are files, not columns of a table")
    column = pick_column(columns, "image", asked, columns)
    return [index for index, role in enumerate(roles) if role == column or (role is None and len(columns) == 1)]
