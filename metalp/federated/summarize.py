"""What a node that holds a private table sends to the center: statistics per variable, no rows.

A summary consists of plain dictionaries, lists, numbers and strings. The `disclosure` module
removes its small cells. This is threshold-based disclosure control, not
differential privacy.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from metalp.analysis.design import ConstantTargetError, Design, build_design
from metalp.arrays import Bools, Ints
from metalp.data.columns import Column, UnusableColumnError, load_column
from metalp.data.conversion import to_table
from metalp.errors import InputError
from metalp.execution.local import single_threaded_blas
from metalp.federated.disclosure import (
    MIN_COUNT,
    Threshold,
)
from metalp.federated.variable_summary import (
    VariableSummarizer,
    compute_sample_rank_variance,
    find_rare_target_rows,
    has_two_labels,
)
from metalp.settings import Settings

SUMMARY_VERSION = 1


def summarize(
    X: Any,
    settings: Settings,
    min_count: int = MIN_COUNT,
    *,
    person_column: str | None = None,
    share_labels: Collection[str] = (),
) -> dict[str, Any]:
    """Summarise a frame or an Arrow table for `combine_summaries`.

    No count or statistic describes fewer than `min_count` persons. Persons are the distinct values
    of `person_column`, and also those of `settings.cluster`; without either, they are rows.

    Category labels are sent only for the columns in `share_labels` and those with exactly two
    values. Any other categorical column is summarised by its overall test alone.
    """
    if min_count < 1:
        raise InputError(f"min_count must be at least 1, got {min_count}")
    settings = replace(settings, by=None, partitions=None, figures=False)
    table = to_table(X)
    feature_names = settings.select_features(table.column_names)
    shared_names = {share_labels} if isinstance(share_labels, str) else set(share_labels)
    _check_policy(table.column_names, settings, person_column, shared_names)
    id_names = [name for name in {person_column, settings.cluster} if name is not None]
    threshold = Threshold(min_count, tuple(_read_person_ids(table, name) for name in id_names))

    is_categorical = settings.target in settings.categorical
    target_column = _read_role_column(table, settings.target, is_categorical=is_categorical)
    has_target = ~np.isnan(target_column.values)
    is_included, design = _drop_rare_target_values(table, has_target, settings, threshold)
    summary: dict[str, Any] = {
        "version": SUMMARY_VERSION,
        "request": get_request_key(settings),
        "rows": 0,
        "classes": [],
        "class_counts": [],
        "classes_withheld": False,
        "variables": [],
    }
    if not threshold.is_met(is_included):
        return summary

    target_fields = _summarize_target(target_column, is_included, design, settings, shared_names)
    summarizer = VariableSummarizer(
        table,
        is_included,
        design,
        settings,
        threshold.select_rows(is_included),
        shared_names,
        has_private_classes="private_classes" in target_fields,
    )
    with single_threaded_blas():
        variables = [
            {"name": name, "withheld": False, "set_aside": "identifier"}
            if name == person_column
            else summarizer.summarize_variable(name)
            for name in feature_names
        ]
    return summary | {
        **target_fields,
        "rows": int(is_included.sum()),
        "rows_without_target": (
            None if threshold.is_small_cell(~has_target) else int(np.sum(~has_target))
        ),
        "classes_withheld": bool((has_target & ~is_included).any()),
        "variables": variables,
    }


def get_request_key(settings: Settings) -> list[Any]:
    """The settings on which summaries must agree if they are to be combined."""
    return [settings.target, settings.cluster, settings.paper, settings.m]


def _check_policy(
    column_names: list[str], settings: Settings, person_column: str | None, shared_names: set[str]
) -> None:
    if unknown := sorted(shared_names.difference(column_names)):
        raise InputError(f"share_labels must name columns of X, got {unknown[0]!r}")
    if person_column is not None and person_column not in column_names:
        raise InputError(f"person_column must name a column of X, got {person_column!r}")
    if person_column == settings.target:
        raise InputError(f"{person_column!r} identifies persons, so it cannot be the target")


def _read_role_column(table: Any, name: str, *, is_categorical: bool) -> Column:
    try:
        return load_column(name, table[name].chunks, table.num_rows, codes=is_categorical)
    except UnusableColumnError as reason:
        raise InputError(f"column {name!r} holds {reason}") from None


def _read_person_ids(table: Any, name: str) -> Ints:
    """All rows without an ID count as one person, since they might be."""
    codes = _read_role_column(table, name, is_categorical=True).values
    return np.asarray(np.nan_to_num(codes + 1), np.intp)


def _drop_rare_target_values(
    table: Any, has_target: Bools, settings: Settings, threshold: Threshold
) -> tuple[Bools, Design | None]:
    """The rows to summarise, and their design, which is None if the target is constant."""
    is_included = has_target.copy()
    while threshold.is_met(is_included):
        roles = {name: table[name].filter(is_included).chunks for name in settings.roles}
        try:
            design = build_design(roles, settings)
        except ConstantTargetError:
            break
        every_row = np.ones(design.outline.rows, bool)
        is_rare = find_rare_target_rows(design, every_row, threshold.select_rows(is_included))
        if not is_rare.any():
            return is_included, design
        is_included[np.flatnonzero(is_included)[is_rare]] = False
    return is_included, None


def _summarize_target(
    column: Column,
    is_included: Bools,
    design: Design | None,
    settings: Settings,
    shared_names: set[str],
) -> dict[str, Any]:
    fields: dict[str, Any] = {"target_constant": design is None}
    if design is not None:
        classes, counts = list(design.outline.target.classes), list(design.outline.target.counts)
        if not classes:
            fields["target_scores"] = design.outline.target.scores
    elif column.is_time:
        return fields
    else:
        value = column.values[is_included][:1].astype(float)
        classes = (
            value.tolist() if column.dictionary is None else column.get_levels(value.astype(int))
        )
        counts = [int(is_included.sum())]
    # A constant number, such as a customer's ID, is as private as a label.
    is_plain_number = column.dictionary is None and (design is not None or classes[0] in (0, 1))
    if is_plain_number or settings.target in shared_names or has_two_labels(column):
        if design is not None:
            fields["target_variance"] = compute_sample_rank_variance(design.whole.y)
        return fields | {"classes": classes, "class_counts": counts}
    return fields | {"private_classes": "text" if isinstance(classes[0], str) else "number"}
