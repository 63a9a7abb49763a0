"""Names as people write them."""

import unicodedata


def same_spelling(name: str) -> str:
    """macOS stores accents decomposed; people type them composed."""
    return unicodedata.normalize("NFC", name)
