"""String normalization."""

import unicodedata


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, casefolded and with whitespace collapsed."""
    return normalize_text(name).casefold()
