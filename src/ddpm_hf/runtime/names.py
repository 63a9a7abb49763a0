"""Names as people write them: their spelling, and whether one is a local path or a Hub id."""

import os
import re
import unicodedata

from ..errors import InputError


def same_spelling(name: str) -> str:
    """Compose a name's accents, as people type them. macOS stores them decomposed."""
    return unicodedata.normalize("NFC", name)


_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def locate(name: str | os.PathLike, what: str) -> tuple[str, bool]:
    """Return `name` with `~` expanded, and whether it is on this machine. Otherwise it has the form of a Hub id."""
    location = os.path.expanduser(name)
    if not location.strip():
        raise InputError(f"the name of the {what} is empty, as when a shell variable is not set")
    is_local = os.path.exists(location)
    if not is_local and not _HUB_ID.fullmatch(location):
        raise InputError(f"the {what} {name} does not exist")
    return location, is_local
