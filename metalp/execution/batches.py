"""Screening many short columns at once, as if each were a partition of one long column.

NumPy's overhead for each call would otherwise take ten times as long as the arithmetic.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from metalp.analysis.column_analysis import (
    ColumnResult,
    PreparedColumn,
    build_column_result,
    compute_merged_p,
    count_polynomials,
    examine_spread,
    prepare_column,
)
from metalp.analysis.design import Design
from metalp.analysis.inference import AssociationResult, analyze_tables
from metalp.arrays import iterate_slices
from metalp.data.columns import Feature, UnusableColumnError, classify_numbers, summarize_numbers
from metalp.data.sources import ArrowSource, Source, iterate_column_chunks
from metalp.settings import Settings
from metalp.statistics.hypothesis_tests import adjust_benjamini_hochberg
from metalp.statistics.score_functions import ScoreSpecification
from metalp.statistics.tabulation import SMALL_PARTITION_ROWS, tabulate_columns

# The cells that are read at a time. Columns of a similar kind among them share a batch.
_CELLS_PER_TASK = 1 << 20
_CELLS_PER_BATCH = 1 << 17  # rows, or scores × values; more spill the CPU cache
_NUMERIC_TYPE_IDS = {
    pa.type_for_alias(name).id for name in ("f4", "f8", "i1", "i2", "i4", "i8", "u1")
}


def can_screen_in_batches(design: Design, settings: Settings) -> bool:
    is_split = design.groups or design.random or settings.cluster
    is_binned = settings.exact_rows is not None and design.outline.rows > settings.exact_rows
    return design.outline.rows <= SMALL_PARTITION_ROWS and not (is_split or is_binned)


def screen_in_batches(
    names: Sequence[str],
    source: Source,
    design: Design,
    settings: Settings,
    report_progress: Callable[[int], None],
) -> list[ColumnResult]:
    """The same results as `screen_column` gives for each of `names`."""

    def prepare_by_name(name: str) -> PreparedColumn:
        return prepare_column(name, iterate_column_chunks(source, name), design, settings)

    evidence: list[ColumnResult] = []
    for task in iterate_slices(len(names), _CELLS_PER_TASK // design.rows_read + 1):
        report_progress(len(evidence))
        numeric = _prepare_numeric_columns(names[task], source, design, settings)
        columns = [numeric.get(name) or prepare_by_name(name) for name in names[task]]
        associations = _analyze_features([column.feature for column in columns], design, settings)
        missingness = _analyze_features([column.indicator for column in columns], design, settings)
        for results in zip(columns, associations, missingness, strict=True):
            evidence.append(build_column_result(*results, design, settings))

    # The spread test costs as much as five columns' statistics, so only candidates get it.
    for index in _find_selection_candidates(evidence, settings):
        if (feature := prepare_by_name(names[index]).feature) is not None:
            differences = examine_spread(feature, evidence[index], design, settings)
            evidence[index] = replace(evidence[index], spread_differences=differences)
    report_progress(len(evidence))
    return evidence


def _prepare_numeric_columns(
    names: Sequence[str], source: Source, design: Design, settings: Settings
) -> dict[str, PreparedColumn]:
    """`prepare_column` at once for those of `names` that hold plain numbers, in memory."""
    if not isinstance(source, ArrowSource):
        return {}
    table, codes = source.table.select(names), set(settings.categorical)
    types = zip(names, table.schema.types, strict=True)
    names = [name for name, kind in types if kind.id in _NUMERIC_TYPE_IDS and name not in codes]
    if not names:
        return {}
    batches = table.select(names).to_batches()
    tensors = [
        batch.to_tensor(null_to_nan=True, row_major=False) for batch in batches if len(batch)
    ]
    matrix = np.concatenate([tensor.to_numpy().T for tensor in tensors], axis=1, dtype=float)
    matrix = matrix if design.row_mask is None else matrix[:, design.row_mask]
    missing_masks = np.isnan(matrix)
    missing_counts = np.count_nonzero(missing_masks, axis=1).tolist()
    columns = {}
    for name, values, is_missing, missing_count, summary in zip(
        names, matrix, missing_masks, missing_counts, summarize_numbers(matrix), strict=True
    ):
        if missing_count == len(values):
            continue
        column = columns[name] = PreparedColumn(name)
        column.record_missing(is_missing, missing_count, settings)
        try:
            column.feature = classify_numbers(
                name, values, summary, may_be_identifier=settings.features is None
            )
        except UnusableColumnError as reason:
            column.set_aside = str(reason)
    return columns


def _find_selection_candidates(evidence: list[ColumnResult], settings: Settings) -> list[int]:
    merged = enumerate(map(compute_merged_p, evidence))
    p_values = {index: p for index, p in merged if p is not None}
    adjusted = zip(p_values, adjust_benjamini_hochberg(list(p_values.values())), strict=True)
    return [index for index, p in adjusted if p < settings.alpha or settings.paper]


def _analyze_features(
    features: Sequence[Feature | None], design: Design, settings: Settings
) -> list[AssociationResult | None]:
    # A batch is padded to its widest column, so columns are grouped by their width.
    batches: dict[tuple[int | None, bool, int], list[tuple[int, Feature]]] = defaultdict(list)
    row_count, y_specification = design.outline.rows, design.outline.target.score_specification
    for index, feature in enumerate(features):
        if feature is not None:
            width = min(len(feature.span), row_count) if feature.span else row_count
            key = (
                count_polynomials(feature, settings),
                width < row_count,
                1 << (width - 1).bit_length(),
            )
            batches[key].append((index, feature))

    associations: list[AssociationResult | None] = [None] * len(features)
    for (m, is_narrow, width), members in batches.items():
        score_specification = ScoreSpecification(m)
        cells = max(row_count, min(width, row_count) * (m or width) * design.outline.target.scores)
        for batch in iterate_slices(len(members), max(1, _CELLS_PER_BATCH // cells)):
            matrix = np.array([feature.values for _, feature in members[batch]], float)
            joint = tabulate_columns(matrix, design.whole, is_narrow=is_narrow)
            results = analyze_tables(joint, score_specification, y_specification, settings)
            for (index, _), association in zip(members[batch], results, strict=True):
                associations[index] = association
    return associations
