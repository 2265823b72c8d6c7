"""One variable's entry in a node's summary, without small cells or private labels."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from metalp.analysis.column_analysis import (
    NO_GROUP_VARIES,
    FeatureAnalysis,
    build_feature,
    build_missing_indicator,
    get_max_levels,
    screen_column,
)
from metalp.analysis.design import Design
from metalp.arrays import Bools, Numbers
from metalp.data.columns import Column, Feature, UnusableColumnError, load_column
from metalp.federated.disclosure import (
    Threshold,
    WithheldError,
    find_rare_classes,
    find_score_support,
    impute_missing_levels,
    merge_rare_levels,
    merge_rare_numbers,
)
from metalp.federated.overall_test import OverallTest
from metalp.settings import Settings
from metalp.statistics.small_groups import compute_rank_variance

WITHHELD = "withheld"
_PRIVATE_LABELS = "private labels"  # the reason shown by a center that ignores the key "test"


@dataclass(frozen=True)
class VariableSummarizer:
    table: Any
    is_included: Bools  # of the table's rows; `design` and `threshold` cover only these
    design: Design | None
    settings: Settings
    threshold: Threshold
    shared_names: set[str]
    has_private_classes: bool

    def summarize_variable(self, name: str) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": name, "withheld": False}
        try:
            column, shares_labels = self._read_column(name)
            column, entry["withheld"] = self._mask_rare_target_rows(column)
            entry |= self._summarize_missingness(column)
            if shares_labels and column.dictionary is not None:
                entry |= _describe_single_level(column, entry["n"])
            entry["margins"] = self._summarize_margins(column, entry["n"])
            fields = self._summarize_values(name, column, shares_labels)
        except UnusableColumnError as reason:
            return entry | {"set_aside": str(reason)}
        except WithheldError:
            return entry | {"set_aside": WITHHELD, "withheld": True}
        margins = entry.pop("margins") | fields.pop("margins", {})
        if "statistics" not in fields and "test" not in fields:
            entry["margins"] = margins
        return entry | fields | {"withheld": entry["withheld"] or fields.get("withheld", False)}

    def _summarize_margins(self, column: Column, row_count: int) -> dict[str, Any]:
        """The target's margin in a variable's rows. Small groups pool it even without an LP."""
        if self.design is None or self.has_private_classes or not row_count:
            return {}
        indices = self.design.whole.y
        if row_count < len(indices):
            indices = indices[~np.isnan(column.values)]
        margins: dict[str, Any] = {"y_variance": compute_sample_rank_variance(indices)}
        if (class_count := len(self.design.outline.target.classes)) > 2:
            margins["class_counts"] = np.bincount(indices, minlength=class_count).tolist()
        return margins

    def _summarize_values(self, name: str, column: Column, shares_labels: bool) -> dict[str, Any]:
        test = self._test_all_levels(name, column)
        if test is not None and (self.has_private_classes or not shares_labels):
            return {"type": "categorical", "test": test, "set_aside": _PRIVATE_LABELS}
        try:
            feature, is_merged = self._build_feature(name, column)
        except (UnusableColumnError, WithheldError):
            if test is None:
                raise
            return {"type": "categorical", "test": test, "set_aside": WITHHELD, "withheld": True}
        fields = self._summarize_feature(feature, shares_labels)
        if test is not None:
            fields["all_levels_test"] = test
        return fields | {"withheld": is_merged or fields.get("withheld", False)}

    def _test_all_levels(self, name: str, column: Column) -> dict[str, Any] | None:
        """The overall test of a column that has too many levels for contrasts, or else None.

        No level is pooled for it: a sum over so many levels describes none of them.
        """
        if self.design is None or column.dictionary is None or self.settings.paper:
            return None
        if np.count_nonzero(column.count_levels()) <= get_max_levels(self.settings):
            return None
        codes = impute_missing_levels(column.values, self.threshold)
        self._count_target_scores(~np.isnan(codes))
        settings = replace(self.settings, categorical=(name,))
        evidence = screen_column(name, [pa.array(codes, from_pandas=True)], self.design, settings)
        return (
            asdict(OverallTest.from_association(evidence.association))
            if evidence.association
            else None
        )

    def _read_column(self, name: str) -> tuple[Column, bool]:
        """The included rows, and whether the column's labels may be sent."""
        is_categorical = name in self.settings.categorical
        chunks = self.table[name].chunks
        column = load_column(name, chunks, self.table.num_rows, codes=is_categorical, bounded=True)
        return column.select_rows(self.is_included), name in self.shared_names or has_two_labels(
            column
        )

    def _mask_rare_target_rows(self, column: Column) -> tuple[Column, bool]:
        """A class of which too few persons have a value is treated as having none."""
        is_present = ~np.isnan(column.values)
        if is_present.all() or not is_present.any():
            return column, False
        is_rare = np.zeros(len(is_present), bool)
        if self.design is not None:
            is_rare[is_present] = find_rare_target_rows(self.design, is_present, self.threshold)
        if not self.threshold.is_met(is_present & ~is_rare):
            raise WithheldError
        return replace(column, values=np.where(is_rare, np.nan, column.values)), bool(is_rare.any())

    def _summarize_missingness(self, column: Column) -> dict[str, Any]:
        is_missing = np.isnan(column.values)
        if not self.threshold.is_met(is_missing):
            return {"n": len(is_missing)}  # too few missing values count as present
        fields: dict[str, Any] = {"n": int(np.sum(~is_missing))}
        if self.settings.paper:
            return fields
        fields["missing_rows"] = int(is_missing.sum())
        if self.design is None or is_missing.all():
            return fields
        indicator = build_missing_indicator(is_missing)
        if not self.has_private_classes:
            return fields | {"missingness": self._compute_statistics(indicator)[0]}
        test = self._compute_overall_test(indicator)
        return fields | ({"missingness_test": test} if test else {})

    def _build_feature(self, name: str, column: Column) -> tuple[Feature, bool]:
        """The feature without small cells, and whether it had any."""
        present_count = int(np.sum(~np.isnan(column.values)))
        feature = build_feature(
            name, column, present_count, self.settings, self.threshold.min_count
        )
        if feature.levels:
            merged = merge_rare_levels(feature, self.threshold)
            return merged, merged is not feature
        values = merge_rare_numbers(column.values, self.settings.m, self.threshold)
        if values is column.values:
            return feature, False
        present_count = int(np.sum(~np.isnan(values)))
        return build_feature(
            name, replace(column, values=values), present_count, self.settings
        ), True

    def _summarize_feature(self, feature: Feature, shares_labels: bool) -> dict[str, Any]:
        has_private_labels = bool(feature.levels) and not shares_labels
        fields: dict[str, Any] = {"type": "categorical" if has_private_labels else feature.kind}
        if not has_private_labels:
            fields |= {"levels": list(feature.levels), "level_counts": list(feature.level_counts)}
            fields["withheld"] = feature.levels_pooled > 0
        if self.design is None:
            if not has_private_labels:
                values = feature.values[~np.isnan(feature.values)]
                fields["margins"] = {"x_variance": compute_sample_rank_variance(values)}
            return fields | {"set_aside": NO_GROUP_VARIES}
        if has_private_labels or self.has_private_classes:
            self._count_target_scores(~np.isnan(feature.values))
            if (test := self._compute_overall_test(feature)) is None:
                return fields | {"set_aside": NO_GROUP_VARIES}
            return fields | {"test": test, "set_aside": _PRIVATE_LABELS}
        statistics, is_truncated = self._compute_statistics(feature)
        return fields | {"statistics": statistics, "withheld": fields["withheld"] or is_truncated}

    def _compute_overall_test(self, feature: Feature) -> dict[str, Any] | None:
        assert self.design is not None
        association = FeatureAnalysis(feature, self.design, self.settings).association
        return None if association is None else asdict(OverallTest.from_association(association))

    def _count_target_scores(self, is_present: Bools) -> int:
        """How many of the target's scores depend on enough of the persons in `is_present`."""
        assert self.design is not None
        target, indices = self.design.outline.target, self.design.whole.y[is_present]
        if target.classes or indices.min() == indices.max():
            return target.scores
        support = find_score_support(indices, target.scores, self.threshold.select_rows(is_present))
        if not support.score_count:
            raise WithheldError
        return support.score_count

    def _compute_statistics(self, feature: Feature) -> tuple[dict[str, Any], bool]:
        """The statistics of the scores that depend on enough persons, and whether others exist."""
        assert self.design is not None
        is_present = ~np.isnan(feature.values)
        target_score_count = self._count_target_scores(is_present)
        analysis = FeatureAnalysis(feature, self.design, self.settings)
        partition = analysis.compute_pooled_statistics(with_sampling=not self.settings.paper)
        exists = ~np.isnan(partition.lp[0])
        score_count = len(exists)
        if analysis.x.ordered:
            threshold = self.threshold.select_rows(is_present)
            support = find_score_support(feature.values[is_present], score_count, threshold)
            score_count = support.score_count
        is_sent = exists.copy()
        is_sent[score_count:] = is_sent[:, target_score_count:] = False
        statistics: dict[str, Any] = {"n": int(partition.n[0])}
        arrays = {
            "lp": partition.lp,
            "variance": partition.variance,
            "rarity": partition.non_normality,
        }
        for key, values in arrays.items():
            if values is not None:
                is_known = is_sent & ~np.isnan(values[0])
                matrix = np.where(is_known, values[0], np.array(None))
                if not self.design.outline.target.classes and matrix.shape[1] > 1:
                    # In version 1, `key` has exactly one column for a numeric target.
                    matrix, statistics[f"higher_{key}"] = matrix[:, :1], matrix[:, 1:].tolist()
                statistics[key] = matrix.tolist()
        if partition.margins is not None:
            statistics["margins"] = partition.margins[0].tolist()
        if partition.y_counts is not None:
            statistics["class_counts"] = partition.y_counts[0].astype(int).tolist()
        return statistics, bool((exists & ~is_sent).any())


def compute_sample_rank_variance(values: Numbers) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return float(compute_rank_variance(counts[None].astype(float))[0])


def _describe_single_level(column: Column, row_count: int) -> dict[str, Any]:
    """A constant column has no score at this node, but its level counts in the combined table."""
    used_codes = np.flatnonzero(column.count_levels())
    if len(used_codes) != 1:
        return {}
    return {"levels": column.get_levels(used_codes), "level_counts": [row_count]}


def has_two_labels(column: Column) -> bool:
    return column.dictionary is not None and np.count_nonzero(column.count_levels()) == 2


def find_rare_target_rows(design: Design, mask: Bools, threshold: Threshold) -> Bools:
    """Of the rows in `mask`, those whose target value too few of the others have."""
    target, indices = design.outline.target, design.whole.y[mask]
    if target.classes:
        return find_rare_classes(indices, threshold.select_rows(mask))
    max_scores = max(target.scores, Settings.m)
    return find_score_support(indices, max_scores, threshold.select_rows(mask)).outliers
