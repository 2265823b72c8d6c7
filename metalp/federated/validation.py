"""Validation of a node's summary. Its structure, types and ranges are all untrusted."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar, get_args

import numpy as np

from metalp.arrays import Floats
from metalp.data.columns import Kind, Level
from metalp.errors import InputError
from metalp.federated.overall_test import OverallTest
from metalp.federated.summarize import SUMMARY_VERSION, get_request_key
from metalp.settings import MAX_CLASSES, MAX_LEVELS, Settings
from metalp.statistics.partitions import MARGIN_RANGES, UNBIASED_LP11

MAX_VARIABLES = 100_000
_MAX_ROWS = 2**48
_MAX_REASON_LENGTH = 80
_STATISTIC_RANGES = {"lp": (-1 - 1e-9, 1 + 1e-9), "variance": (0, 1e15), "rarity": (0, 1e18)}
Value = TypeVar("Value")


@dataclass(frozen=True)
class NodeStatistics:
    n: int
    arrays: Floats  # (lp, and without `paper` also variance and rarity; j; k)
    margins: Floats  # one row of `PartitionStatistics.margins`
    class_counts: tuple[int, ...]  # among the `n` rows; empty if they are not sent


@dataclass(frozen=True)
class NodeMargins:
    """What a node contributes to pooled variances where a variable or the target is constant."""

    x_variance: float = 0.0  # of the ranks
    y_variance: float = 0.0
    class_counts: tuple[int, ...] = ()  # empty if the target has at most two classes


@dataclass(frozen=True)
class NodeVariable:
    type: Kind | None
    row_count: int | None  # of the rows that have a value; None if it is withheld
    levels: tuple[Level, ...]
    level_counts: tuple[int, ...]
    association: NodeStatistics | OverallTest | None
    all_levels_test: OverallTest | None  # if `association` covers only the frequent levels
    margins: NodeMargins
    missing_rows: int
    missingness: NodeStatistics | OverallTest | None
    set_aside: str | None  # why there is no `association`
    withheld: bool


@dataclass(frozen=True)
class NodeSummary:
    rows: int  # 0 if the node had nothing that it could send
    rows_without_target: int | None  # None if it is withheld
    classes: tuple[Level, ...]
    class_counts: tuple[int, ...]
    classes_withheld: bool
    has_private_classes: bool
    has_text_target: bool
    has_constant_target: bool
    target_score_count: int
    target_variance: float  # of its ranks
    variables: dict[str, NodeVariable]


def check_summary(message: Any, settings: Settings) -> NodeSummary:
    """Raise InputError, naming the invalid field, unless `message` answers `settings`."""
    message = _check_type(message, dict, "the summary")
    if message.get("version") != SUMMARY_VERSION:
        raise InputError(f"its summary is not of version {SUMMARY_VERSION}")
    if _check_list(message.get("request"), "request", 8) != get_request_key(settings):
        raise InputError("its summary answers another request")
    rows = _check_count(message.get("rows"), "rows", _MAX_ROWS)
    if (rows_without_target := message.get("rows_without_target", 0)) is not None:
        _check_count(rows_without_target, "rows_without_target", _MAX_ROWS)
    classes, class_counts = _check_levels(
        message.get("classes"), message.get("class_counts"), rows, MAX_CLASSES
    )
    is_constant = _check_type(message.get("target_constant", False), bool, "target_constant")
    if None in classes or (classes and is_constant != (len(classes) == 1)):
        raise InputError("classes must be named, and a single one requires target_constant")
    private_classes = message.get("private_classes")
    if private_classes not in (None, "text", "number") or (private_classes and classes):
        raise InputError('private_classes must be "text" or "number", and excludes classes')

    target_score_count = 0 if is_constant or private_classes else max(1, len(classes) - 1)
    if target_score_count and not classes:
        target_score_count = _check_count(
            message.get("target_scores", 1), "target_scores", MAX_CLASSES - 1, minimum=1
        )
    variables = {}
    for entry in _check_list(message.get("variables"), "variables", MAX_VARIABLES):
        entry = _check_type(entry, dict, "a variable")
        name = _check_type(entry.get("name"), str, "a variable's name")
        is_unrequested = settings.features is not None and name not in settings.features
        if name in variables or name in settings.roles or is_unrequested:
            raise InputError(f"{name[:_MAX_REASON_LENGTH]!r} is repeated, or was not requested")
        variables[name] = _check_variable(entry, rows, target_score_count, settings)
    return NodeSummary(
        rows,
        rows_without_target,
        classes,
        class_counts,
        _check_type(message.get("classes_withheld"), bool, "classes_withheld"),
        has_private_classes=private_classes is not None,
        has_text_target=private_classes == "text" or has_text_levels(classes),
        has_constant_target=is_constant,
        target_score_count=target_score_count,
        target_variance=_check_number(message.get("target_variance", 0), "target_variance", 0, 1),
        variables=variables,
    )


def has_text_levels(levels: tuple[Level, ...]) -> bool:
    return any(isinstance(level, str) for level in levels)


def _check_variable(
    entry: dict[str, Any], rows: int, target_score_count: int, settings: Settings
) -> NodeVariable:
    # Pooling may add one level to the limit, and the paper's recipe has no limit.
    max_levels = rows if settings.paper else MAX_LEVELS + 1
    levels, level_counts = _check_levels(
        entry.get("levels", []), entry.get("level_counts", []), rows, max_levels
    )
    kind = entry.get("type")
    if kind not in get_args(Kind) and entry.keys() & {"type", "statistics", "test"}:
        raise InputError(f"a variable's type must be one of {', '.join(get_args(Kind))}")

    association: NodeStatistics | OverallTest | None = None
    missingness: NodeStatistics | OverallTest | None = None
    reason = None
    if "statistics" in entry:
        if len(levels) == 1 or (kind == "categorical" and not levels):
            raise InputError("a variable with categories must have at least two")
        score_count = len(levels) - 1 if levels and not settings.paper else settings.m
        shape = score_count, target_score_count
        association = _check_statistics(entry["statistics"], rows, shape, settings)
    elif "test" in entry:
        association = _check_overall_test(entry["test"], rows)
    else:
        reason = _check_type(entry.get("set_aside"), str, "set_aside")[:_MAX_REASON_LENGTH]
    if "missingness" in entry:
        shape = settings.m, target_score_count
        missingness = _check_statistics(entry["missingness"], rows, shape, settings)
    elif "missingness_test" in entry:
        missingness = _check_overall_test(entry["missingness_test"], rows)
    row_count = _check_count(entry["n"], "n", rows) if "n" in entry else None
    return NodeVariable(
        kind,
        association.n if association else row_count,
        levels,
        level_counts,
        association,
        _check_overall_test(entry["all_levels_test"], rows) if "all_levels_test" in entry else None,
        _check_entry_margins(entry.get("margins", {}), rows, target_score_count),
        _check_count(entry.get("missing_rows", 0), "missing_rows", rows),
        missingness,
        reason,
        _check_type(entry.get("withheld"), bool, "withheld"),
    )


def _check_overall_test(fields: Any, rows: int) -> OverallTest:
    fields = _check_type(fields, dict, "test")
    return OverallTest(
        _check_count(fields.get("n"), "n", rows, minimum=2),
        _check_number(fields.get("p"), "p", 0, 1),
        _check_number(fields.get("effect"), "effect", -MAX_CLASSES, MAX_CLASSES),
    )


def _check_statistics(
    fields: Any, rows: int, shape: tuple[int, int], settings: Settings
) -> NodeStatistics:
    fields = _check_type(fields, dict, "statistics")
    if not shape[1]:
        raise InputError("statistics require a target that varies and has no private classes")
    keys = ["lp"] if settings.paper else list(_STATISTIC_RANGES)
    arrays = np.array([_check_score_matrix(fields, key, shape) for key in keys])
    exists = ~np.isnan(arrays[0])
    # Only a variance over clusters may be unknown, when a node has just one.
    if np.isnan(arrays[1 if settings.cluster is None else 2 :, exists]).any():
        raise InputError("a statistic lacks its variance or rarity")
    n = _check_count(fields.get("n"), "n", rows, minimum=2)
    class_counts = _check_class_counts(fields, n, shape[1] + 1)
    return NodeStatistics(n, arrays, _check_margins(fields, n, arrays[0, 0, 0]), class_counts)


def _check_class_counts(fields: dict[str, Any], rows: int, class_count: int) -> tuple[int, ...]:
    counts = _check_list(fields.get("class_counts", []), "class_counts", MAX_CLASSES)
    if len(counts) not in (0, class_count):
        raise InputError(f"class_counts must have {class_count} items, got {len(counts)}")
    return tuple(_check_count(count, "a class's count", rows) for count in counts)


def _check_entry_margins(fields: Any, rows: int, target_score_count: int) -> NodeMargins:
    fields = _check_type(fields, dict, "margins")
    return NodeMargins(
        _check_number(fields.get("x_variance", 0), "x_variance", 0, 1),
        _check_number(fields.get("y_variance", 0), "y_variance", 0, 1),
        _check_class_counts(fields, rows, target_score_count + 1),
    )


def _check_margins(fields: dict[str, Any], n: int, lp11: float) -> Floats:
    if "margins" not in fields:  # optional: assume no ties, and clusters of one row
        margins = np.array([1 / 3, 1 / 3, 0, n - 1, 1, 1])
        margins[UNBIASED_LP11] = np.nan_to_num(lp11)
        return margins
    values = _check_list(fields["margins"], "margins", len(MARGIN_RANGES))
    if len(values) < len(MARGIN_RANGES):
        raise InputError(f"margins must have {len(MARGIN_RANGES)} items, got {len(values)}")
    pairs = zip(values, MARGIN_RANGES, strict=True)
    return np.array([_check_number(value, "margins", *limits) for value, limits in pairs])


def _check_score_matrix(fields: dict[str, Any], key: str, shape: tuple[int, int]) -> Floats:
    """The columns of a numeric target's higher scores have a key of their own."""
    if (higher := fields.get(f"higher_{key}")) is None:
        return _check_matrix(fields.get(key), key, shape)
    first_column = _check_matrix(fields.get(key), key, (shape[0], 1))
    return np.hstack([first_column, _check_matrix(higher, key, (shape[0], shape[1] - 1))])


def _check_matrix(value: Any, field_name: str, shape: tuple[int, int]) -> Floats:
    matrix_rows = _check_list(value, field_name, shape[0])
    matrix = [_check_list(row, field_name, shape[1]) for row in matrix_rows]
    if [len(row) for row in matrix] != [shape[1]] * shape[0]:
        raise InputError(f"{field_name} must be {shape[0]} by {shape[1]}")
    for cell in (cell for row in matrix for cell in row if cell is not None):
        _check_number(cell, field_name, *_STATISTIC_RANGES[field_name])
    return np.array(matrix, float)


def _check_levels(
    levels: Any, counts: Any, rows: int, max_length: int
) -> tuple[tuple[Level, ...], tuple[int, ...]]:
    levels = _check_list(levels, "levels", max_length)
    counts = _check_list(counts, "counts", max_length)
    for count in counts:
        _check_count(count, "a level's count", rows, minimum=1)
    if len(counts) != len(levels) or sum(counts) > rows:
        raise InputError(f"each level needs a count, and their sum must be at most {rows:,}")
    named = levels[:-1] if levels and levels[-1] is None else levels
    are_numbers = all(type(x) is int or (type(x) is float and not math.isnan(x)) for x in named)
    if not (are_numbers or all(type(level) is str for level in named)):
        raise InputError("levels must be all text or all numbers")
    if any(earlier >= later for earlier, later in pairwise(named)):
        raise InputError("levels must be distinct and sorted")
    return tuple(levels), tuple(counts)


def _check_list(value: Any, field_name: str, max_length: int) -> list[Any]:
    if not isinstance(value, list | tuple) or len(value) > max_length:
        raise InputError(f"{field_name} must be a list of at most {max_length:,} items")
    return list(value)


def _check_count(value: Any, field_name: str, maximum: int, minimum: int = 0) -> int:
    if type(value) is not int or not minimum <= value <= maximum:
        raise InputError(f"{field_name} must be an integer from {minimum} to {maximum:,}")
    return value


def _check_number(value: Any, field_name: str, minimum: float, maximum: float) -> float:
    if type(value) not in (int, float) or not minimum <= value <= maximum:
        raise InputError(f"{field_name} must be numeric, from {minimum:.3g} to {maximum:.3g}")
    return float(value)


def _check_type(value: Any, expected_type: type[Value], field_name: str) -> Value:
    if not isinstance(value, expected_type):
        raise InputError(f"{field_name} must be of type {expected_type.__name__}")
    return value
