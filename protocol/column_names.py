"""Normalizes column names for comparison."""

import unicodedata


def normalize_column_name(name: str) -> str:
    """Remove case, spacing, underscores and a leading `#`."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(folded.replace("_", " ").split()).lstrip("#") or folded
