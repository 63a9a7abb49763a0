"""A card as its owner keeps it: changed line by line, so that all that we did not write stays as it is."""

import re
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, Self

import yaml

from ..errors import InputError

BOM = "\ufeff"
_COUNTERS = ("| Steps |", "| Time |", "| Held-out L_simple |", "| Copies |", "| State |")
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class CardText:
    header: str  # the YAML between the dashes
    body: str
    newline: str = "\n"
    bom: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        plain = text.removeprefix(BOM).replace("\r\n", "\n").replace("\r", "\n")
        match = _HEADER.match(plain)
        header, body = (match[1], plain[match.end() :]) if match else ("", plain)
        return cls(header, body, "\r\n" if "\r\n" in text else "\n", BOM * text.startswith(BOM))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            card = cls.parse(path.read_bytes().decode())
            card.metadata  # noqa: B018
        except UnicodeError:
            raise InputError(f"the card {path} is not UTF-8 text; save it as that") from None
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise InputError(
                f"the metadata at the top of {path} is not valid: {' '.join(str(error).split())}"
            ) from None
        return card

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(yaml.safe_load(self.header) or {})

    def __str__(self) -> str:
        """As the Hub reads it."""
        return f"---\n{self.header}---\n{self.body}" if self.header else self.body

    def encode(self) -> bytes:
        """As its owner's editor saved it."""
        return (self.bom + str(self).replace("\n", self.newline)).encode()

    def with_value(self, key: str, value: Any) -> Self:
        """Only that key's lines are written anew, and their comments stay. A value of None removes the key."""
        if self.metadata.get(key) == value:
            return self
        tree = yaml.compose(self.header)
        if isinstance(tree, yaml.MappingNode) and tree.flow_style:
            return replace(self, header=yaml.safe_dump(self.metadata, sort_keys=False)).with_value(key, value)
        lines = self.header.splitlines(keepends=True)
        starts = {name.value: name.start_mark.line for name, _ in tree.value} if tree else {}
        start = starts.get(key, len(lines))
        end = min((line for line in starts.values() if line > start), default=len(lines))
        comments = [match[1] + "\n" for line in lines[start:end] if (match := re.search(r"(?:^|\s)(#.*)", line))]
        written = [] if value is None else [yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True)]
        return replace(self, header="".join([*lines[:start], *written, *comments, *lines[end:]]))

    def lines_beyond(self, *others: "CardText") -> list[str]:
        """The lines of the body that none of `others` has."""
        known = {_plain(line) for other in others for line in other.body.split("\n")}
        return [line for line in self.body.split("\n") if _plain(line) and _plain(line) not in known]

    def merge(self, before: "CardText", after: "CardText") -> Self:
        """Make the changes from `before` to `after`, except where this card has its own."""
        merged, own, old, new = self, self.metadata, before.metadata, after.metadata
        for key in old | new:
            if own.get(key) == old.get(key):
                merged = merged.with_value(key, new.get(key))
        lines = _merge_lines(*(card.body.split("\n") for card in (self, before, after)))
        return replace(merged, body="\n".join(lines))


def _plain(line: str) -> str:
    """Editors pad tables and trim line ends; and after a kill, a card may count other steps than its model."""
    line = " ".join(line.split())
    return re.sub(r"\d[\d,.]*", "0", line) if line.startswith(_COUNTERS) else line


def _subject(line: str) -> list[str]:
    """A table row's first cell, or any other line's first word."""
    return line.split("|")[1:2] if line.startswith("|") else line.split()[:1]


def _merge_lines(own: list[str], before: list[str], after: list[str]) -> list[str]:
    place: dict[int, int] = {}  # of each line of `before` that is still in `own`
    matcher = SequenceMatcher(None, [*map(_plain, before)], [*map(_plain, own)], autojunk=False)
    for start, own_start, size in matcher.get_matching_blocks():
        if "".join(before[start : start + size]).strip():
            place |= {start + offset: own_start + offset for offset in range(size)}
    slots = [[line] for line in own] + [[]]
    for kind, start, end, new_start, new_end in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        if kind == "equal":
            continue
        untouched = [place[index] for index in range(start, end) if index in place]
        edited = [_subject(before[index]) for index in range(start, end) if index not in place]
        added = [line for line in after[new_start:new_end] if _subject(line) not in edited]
        if start == end and {*map(_plain, added)} <= {*map(_plain, own)}:
            continue
        for index in untouched:
            slots[index].pop()
        at = untouched[0] if untouched else place[start - 1] + 1 if start - 1 in place else place.get(end)
        if at is not None:
            slots[at][:0] = added
    return [line for slot in slots for line in slot]
