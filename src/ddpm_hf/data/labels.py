"""Finds each picture's class: in a `metadata.jsonl`, `.csv` or `.parquet`, in its container, or from its folder."""

import csv
import io
import json
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..config.data import DataConfig
from ..errors import InputError, first_line, flag
from ..runtime.names import same_spelling
from .files import FILE_NAME, PICTURE_SUFFIXES, STYLEGAN_LABELS, Found, Item, Record
from .rows import number_labels
from .splits import shared_depth

LABEL_COLUMNS = ("label", "cls")
MAX_CLASSES = 25_000
BESIDE = "/beside"  # the column of a picture that is only another's partner
PARTNERS = "/partners"  # in a record: the other pictures that its row names, by column
# StyleGAN's folders hold a thousand pictures each, and are no classes.
_STORED_BY_STYLEGAN = re.compile(r"\d{5}/img\d{8}\.\w+$")


def label_items(
    items: list[Item], found: Found, depth: int, config: DataConfig, needed: bool, notes: list[str]
) -> tuple[list[Item], list[Item], np.ndarray, list[str]]:
    """Return the pictures that are meant, any conditions from a column, their labels and the class names.

    Labels come from metadata, or else from the folders at `depth`.
    """
    try:
        records = _records(items, found, needed or bool(config.label_column), notes)
    except InputError as error:
        if needed or config.label_column or config.image_column or config.condition_column:
            raise
        notes.append(f"the metadata is not used: {error}")
        records = None
    meant = _choose_column(items, records, config.image_column, config.condition_column)
    if 0 < len(meant) < len(items):  # a column's own folder is no class
        depth = max(depth, shared_depth([items[index].name for index in meant]))
    items, records = [items[index] for index in meant], records and [records[index] for index in meant]
    if config.label_column and not records:
        raise InputError(f"{flag('label_column')} has no effect: these pictures have no metadata.jsonl or metadata.csv")
    if labels := records and pick_labels(records, config.label_column, needed):
        if None in labels:
            notes.append(f"{labels.count(None):,} pictures have no label, such as {items[labels.index(None)].name}")
        names = sort_labels({label for label in labels if label})
    else:
        parts = (_STORED_BY_STYLEGAN.sub("", item.name).split("/")[depth:] for item in items)
        labels = [_plain_name(part[0]) if len(part) > 1 else None for part in parts]
        names = sorted({name for name in labels if name})
    partners = _partners(items, records, found, config.condition_column) if records and config.condition_column else []
    return items, partners, number_labels(labels, names), names


def _partners(items: list[Item], records: list[Record], found: Found, asked: str) -> list[Item]:
    """Return the picture that each item's row names in the column `asked`."""
    by_name = {_plain_name(item.name): item for item in found.items}
    columns = {column: None for record in records for column in record.get(PARTNERS, ())}
    column = pick_column(columns, "condition", _role(asked), [])
    names = [record.get(PARTNERS, {}).get(column) for record in records]
    if alone := [item.name for item, name in zip(items, names) if name not in by_name]:
        raise InputError(f"{len(alone):,} pictures have no partner in the column {asked}, such as {alone[0]}")
    return [by_name[name] for name in names]


def _role(column: str) -> str:
    """Name a column of file names as `datasets` does: `mask_file_name` is `mask`, and `file_name` is `image`."""
    return column.removesuffix(FILE_NAME).rstrip("_") or "image"


def _records(items: list[Item], found: Found, is_strict: bool, notes: list[str]) -> list[Record] | None:
    by_name: dict[str, Record] = {}
    for name, read in found.metadata:
        for picture, record in _read_metadata(name, read()):
            if by_name.setdefault(picture, record) != record:
                raise InputError(f"{name} has two rows for {picture} that differ")
    present = {_plain_name(item.name) for item in found.items} if by_name else set()
    # A picture that is named only in a further column, as in ControlNet's datasets, is no target.
    for record in list(by_name.values()):
        for path in present.intersection(record[PARTNERS].values()):
            by_name.setdefault(path, {FILE_NAME: BESIDE})
    if missing := sorted(by_name.keys() - present):
        problem = f"the metadata names {len(missing):,} pictures that are not there, such as {missing[0]}"
        # Rows for deleted pictures do no harm, but beside pictures that have no row they are misspellings.
        if is_strict and present - by_name.keys():
            raise InputError(problem)
        notes.append(problem)
    if not by_name and not any(item.record for item in items):
        return None
    return [by_name.get(_plain_name(item.name)) or (item.record() if item.record else {}) for item in items]


def _choose_column(
    items: list[Item], records: list[Record] | None, asked: str | None, condition: str | None
) -> Sequence[int]:
    """Pick the indices of one column's pictures, where each example has several, such as a photograph and a mask."""
    roles = [record.get(FILE_NAME) for record in records] if records else []
    if not any(roles):
        roles = [item.field for item in items]
        keys = Counter((item.path, item.name[: -len(item.field)]) for item in items if item.field and not item.row.page)
        if not asked and not (keys and min(keys.values()) == len(set(roles)) > 1):
            return range(len(items))  # shards may mix suffixes
    columns = sorted({role for role in roles if role} - {BESIDE, condition and _role(condition)})
    if asked and not columns:
        raise InputError(f"{flag('image_column')} has no effect: these pictures are files, not columns of a table")
    column = pick_column(columns, "image", asked, columns)
    return [index for index, role in enumerate(roles) if role == column or (role is None and len(columns) == 1)]


def _plain_name(name: str) -> str:
    """Spell a path or a class one way, whichever system wrote it."""
    return same_spelling(name.strip())


def _read_metadata(name: str, content: bytes) -> list[tuple[str, Record]]:
    """Parse a metadata file into its rows, each with its picture's name from the same root as `name`."""
    try:
        if name.lower().endswith(STYLEGAN_LABELS):
            records = _read_stylegan(content)
        elif name.lower().endswith(".parquet"):
            import pyarrow.parquet

            records = pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
        else:
            text = content.decode("utf-8-sig")
            records = _read_csv(text) if name.lower().endswith(".csv") else _read_lines(text)
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 text; save it as that, which spreadsheets call CSV UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise InputError(f"cannot read {name}: {first_line(error)}") from error
    found, folder = [], posixpath.dirname(name)
    for number, record in enumerate(records, 1):
        columns = [key for key in record if key == FILE_NAME or key.endswith(f"_{FILE_NAME}")]
        if not columns or not isinstance(record[columns[0]], str) or not record[columns[0]]:
            raise InputError(f"row {number} of {name} has no {FILE_NAME}")
        paths = {
            _role(key): _plain_name(posixpath.normpath(posixpath.join(folder, str(value).strip().replace("\\", "/"))))
            for key, value in sorted(record.items(), key=lambda cell: cell[0] in columns)
            if key in columns or (isinstance(value, str) and value.lower().endswith(PICTURE_SUFFIXES))
        }
        others = {key: value for key, value in record.items() if _role(key) not in paths}
        for role in map(_role, columns):
            partners = {other: path for other, path in paths.items() if other != role}
            found.append((paths[role], others | {FILE_NAME: role, PARTNERS: partners}))
    return found


def _read_stylegan(content: bytes) -> list[Record]:
    """Parse the `dataset.json` of StyleGAN and EDM. Another program's file of that name says nothing."""
    parsed = json.loads(content)
    rows = parsed.get("labels") if isinstance(parsed, dict) else None
    pairs = [row for row in rows if isinstance(row, list) and len(row) == 2] if isinstance(rows, list) else []
    return [{FILE_NAME: name, "label": label} for name, label in pairs]


def _read_lines(text: str) -> list[Record]:
    records = []
    for number, line in enumerate(io.StringIO(text, None), 1):
        try:
            records += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError):
            raise ValueError(f"line {number} is not a JSON object") from None
    return records


def _read_csv(text: str) -> list[Record]:
    """Parse a CSV. Its header is the first line that has `file_name`, and shows the delimiter."""
    header = re.search(rf"(?im)(?:^|(?<=\r))[^\r\n]*?(?:\b|_){FILE_NAME}\b[^\r\n]*", text)
    if not header:
        raise ValueError(f"it has no column {FILE_NAME}")
    delimiter = max(",;\t|", key=header[0].count)
    first, *rows = csv.reader(io.StringIO(text[header.start() :], None), delimiter=delimiter, skipinitialspace=True)
    columns = [cell.strip().lower() if cell.strip().lower().endswith(FILE_NAME) else cell.strip() for cell in first]
    records = []
    for cells in ([cell.strip() for cell in row] for row in rows):
        if any(cells[len(columns) :]):
            raise ValueError(f"the row {delimiter.join(cells)} has more cells than the header")
        if any(cells) and [cell.lower() for cell in cells] != [column.lower() for column in columns]:
            records.append({column: cell for column, cell in zip(columns, cells) if column})
    return records


def as_label(value: Any) -> str | None:
    """Turn a cell into a class name. A spreadsheet writes 1 as 1.0 when another cell of the column is empty."""
    text = "" if value is None else _plain_name(str(value))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) or None


def sort_labels(labels: Collection[str]) -> list[str]:
    is_numeric = all(re.fullmatch(r"-?\d+", label) for label in labels)
    return sorted(labels, key=(lambda label: (int(label), label)) if is_numeric else None)


def pick_column(columns: Collection[str], role: str, asked: str | None, candidates: list[str]) -> str:
    if asked is None and len(candidates) == 1:
        return candidates[0]
    for column in (column for same in (str, str.lower) for column in columns if asked and same(column) == same(asked)):
        return column
    problem = f"there is no column {asked!r}" if asked else f"found {len(candidates)} {role} columns"
    way_out = f"choose one of {', '.join(columns)} with {flag(role + '_column')}"
    raise InputError(f"{problem}; {way_out if columns else 'the table has no others'}")


def pick_labels(records: list[Record], asked: str | None, needed: bool) -> list[str | None] | None:
    """Read each record's class from the column that is asked for, is named `label`, or alone has repeating values."""
    columns = {key: None for record in records for key in record if key != FILE_NAME}
    nested = {key for record in records for key, value in record.items() if isinstance(value, dict | list)}
    simple = {key: [as_label(record.get(key)) for record in records] for key in columns if key not in nested}
    named = [column for column in simple if column.lower() in LABEL_COLUMNS]
    repeating = [key for key, found in simple.items() if len(set(found) - {None}) < len(found) - found.count(None)]
    candidates = named or repeating
    if not (asked or len(candidates) == 1 or (needed and candidates)):
        return None
    column = pick_column(simple, "label", asked, candidates)
    if len(set(simple[column])) > MAX_CLASSES:
        raise InputError(f"the column {column} has {len(set(simple[column]))} different values, too many to be classes")
    return simple[column] if are_classes(column, simple[column], bool(asked), needed) else None


def are_classes(column: str, labels: Sequence[Any], is_asked: bool, is_needed: bool) -> bool:
    """Tell classes from measurements, which have fractions. If those repeat, naming their column makes them classes."""
    present = [str(label) for label in labels if label is not None]
    try:
        fractions = [label for label in sorted(set(present)) if float(label) % 1 > 0]
    except ValueError:
        return True
    repeat = 2 * len(set(present)) <= len(present)
    if not fractions or (is_asked and repeat):
        return True
    if is_asked or is_needed:
        way_out = "Round them to a few whole numbers or names"
        way_out += f", or make each value a class with {flag('label_column', column)}" * repeat
        raise InputError(f"the column {column} holds measurements such as {fractions[0]}, not classes. {way_out}")
    return False
