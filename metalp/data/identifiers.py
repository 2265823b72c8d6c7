"""The one rule that tells identifier columns from variables.

Values alone cannot: a year, an age or a depth may count up exactly as a row number does. So a
numeric column is an identifier only if its name and its values both say so.

The table reader imports this module, so it must not import SciPy.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Below this many rows, distinct text is as likely to be a category with rare levels.
MIN_TEXT_IDENTIFIER_ROWS = 20
# Fractions of the rows. They tolerate duplicated records, deleted rows and a logger's restarts.
MIN_DISTINCT_FRACTION = 0.9
MIN_CONSECUTIVE_FRACTION = 0.8

# These patterns match a name's lowercase words, joined by single spaces.
_KEY_NAME = re.compile(r"(.* )?(id|key|uid)|id .*|index|idx|row|row ?names?|record|#|unnamed.*")
_COUNTER_NAME = re.compile(
    r"(.* )?(#|index|idx|row|record|rec|no|nr|num|number|nummer|n°|nº|seq|serial|counter|code|obs"
    r"|observation|case|subject|subj|patient|participant|respondent|person|sample|entry)"
    r"|(row|rec|record|obs|case|subj|subject|pat|patient|sample|seq|serial|s)(id|no|nr|num|number)"
    r"|id(case|no|nr|num|number)"
)
_TIME_NAME = re.compile(r"\b(year|yr|quarter|month|week|day|date|hour|time|timestamp|age)s?\b")
_WORD = re.compile(r"[A-Z]+(?![a-z°º])|[^\W\d_][^\W\d_A-Z]*°?|\d+|#")


def has_identifier_name(name: str) -> bool:
    words = _split_words(name)
    is_match = _KEY_NAME.fullmatch(words) or _COUNTER_NAME.fullmatch(words)
    return bool(is_match) and not _TIME_NAME.search(words)


def is_numeric_identifier(name: str, values: NDArray[Any]) -> bool:
    """Whether a numeric column labels its rows. `values` are in row order, NaN where missing.

    Distinct integers are identifiers under the name of a key (`id`, `plot_id`, `rownames`).
    Under a name that a measurement could have too (`No`, `sample`), they must count the rows.
    """
    if not has_identifier_name(name):
        return False
    values = values[~np.isnan(values)]
    if len(values) == 0 or not np.isfinite(values).all() or (np.floor(values) != values).any():
        return False
    if _is_consecutive(values):
        return True
    distinct_values = np.unique(values)
    is_key = _KEY_NAME.fullmatch(_split_words(name)) is not None
    return len(distinct_values) == len(values) and (is_key or _is_consecutive(distinct_values))


def is_text_identifier(distinct_count: int, present_count: int) -> bool:
    """Whether a text column with these counts of distinct and of non-missing values labels rows."""
    return bool(
        present_count >= MIN_TEXT_IDENTIFIER_ROWS
        and distinct_count > MIN_DISTINCT_FRACTION * present_count
    )


def _split_words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _is_consecutive(values: NDArray[Any]) -> bool:
    return len(values) > 1 and bool(np.mean(np.diff(values) == 1) > MIN_CONSECUTIVE_FRACTION)
