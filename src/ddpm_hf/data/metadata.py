"""Labels from `metadata.jsonl`, `metadata.csv` or `metadata.parquet`, whose `file_name` names each picture."""

import csv
import io
import json
import posixpath
import re
from collections.abc import Collection
from typing import Any

from ..errors import InputError, first_line, flag
from ..runtime.names import same_spelling

FILE_NAME = "file_name"
MAX_CLASSES = 25_000
Record = dict[str, Any]


def plain_name(name: str) -> str:
    """One spelling for a path or a class, whichever system wrote it."""
    return same_spelling(name.strip())


def read_metadata(name: str, content: bytes) -> list[tuple[str, Record]]:
    """Each row, with its picture's name from the same root as `name`."""
    try:
        if name.lower().endswith(".parquet"):
            import pyarrow.parquet

            records = pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
        else:
            text = content.decode("utf-8-sig")
            records = _read_csv(text) if name.lower().endswith(".csv") else _read_lines(text)
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 text; save it as that, which spreadsheets call CSV UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise InputError(f"cannot read {name}: {first_line(error)}") from error
    found = []
    for number, record in enumerate(records, 1):
        columns = [key for key in record if key == FILE_NAME or key.endswith(f"_{FILE_NAME}")]
        if not columns or not isinstance(record[columns[0]], str) or not record[columns[0]]:
            raise InputError(f"row {number} of {name} has no {FILE_NAME}")
        for column in columns:
            path = posixpath.join(posixpath.dirname(name), plain_name(str(record[column])).replace("\\", "/"))
            others = {key: value for key, value in record.items() if key not in columns}
            role = column.removesuffix(FILE_NAME).rstrip("_") or "image"
            found.append((plain_name(posixpath.normpath(path)), others | {FILE_NAME: role}))
    return found


def _read_lines(text: str) -> list[Record]:
    records = []
    for number, line in enumerate(io.StringIO(text, None), 1):
        try:
            records += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError):
            raise ValueError(f"line {number} is not a JSON object") from None
    return records


def _read_csv(text: str) -> list[Record]:
    """The header is the first line that has `file_name`, and it shows the delimiter. Titles may stand above it."""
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
    """A spreadsheet writes 1 as 1.0 when another cell of the column is empty."""
    text = "" if value is None else plain_name(str(value))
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
    way_out = (
        f"choose one of {', '.join(columns)} with {flag(role + '_column')}" if columns else "the table has no others"
    )
    raise InputError(f"{problem}; {way_out}")


def pick_labels(records: list[Record], asked: str | None, needed: bool) -> list[str | None] | None:
    """Each record's class, from the column that is asked for, is named `label`, or alone has repeating values."""
    columns = {key: None for record in records for key in record if key != FILE_NAME}
    values = {column: [record.get(column) for record in records] for column in columns}
    simple = {
        column: [*map(as_label, found)]
        for column, found in values.items()
        if not any(isinstance(value, dict | list) for value in found)
    }
    named = [column for column in simple if column.lower() in ("label", "cls")]
    repeating = [
        column for column, found in simple.items() if len(set(found) - {None}) < len(found) - found.count(None)
    ]
    candidates = named or repeating
    if not (asked or len(candidates) == 1 or (needed and candidates)):
        return None
    column = pick_column(simple, "label", asked, candidates)
    if len(set(simple[column])) > MAX_CLASSES:
        raise InputError(f"the column {column} has {len(set(simple[column]))} different values, too many to be classes")
    return simple[column]
