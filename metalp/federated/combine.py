"""Combining the summaries of tables that stay on their nodes, with each node as a group."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_args

import numpy as np

from metalp.analysis.column_analysis import NO_GROUP_VARIES, ColumnResult
from metalp.analysis.design import DesignSummary, Target, describe_group_count
from metalp.analysis.group_combination import combine_groups
from metalp.analysis.inference import AssociationResult
from metalp.analysis.result import join_names
from metalp.arrays import Ints
from metalp.data.columns import Kind, Level
from metalp.errors import InputError
from metalp.federated.notes import describe_excluded_nodes, describe_omissions
from metalp.federated.overall_test import OverallTest, combine_overall_tests
from metalp.federated.validation import (
    NodeMargins,
    NodeStatistics,
    NodeSummary,
    NodeVariable,
    check_summary,
    has_text_levels,
)
from metalp.screening import Screening, build_screening
from metalp.settings import MAX_CLASSES, MAX_LEVELS, Settings
from metalp.statistics.partitions import MARGIN_COUNT, X_VARIANCE, Y_VARIANCE, PartitionStatistics
from metalp.statistics.small_groups import compute_rank_variance

Item = TypeVar("Item")
_MAX_COMBINED_LEVELS = 4 * MAX_LEVELS


class _PrivateClassTarget(Target):
    """A target whose classes at least one node does not name."""

    @property
    def kind(self) -> str:
        return "classes"


@dataclass(frozen=True)
class _NodePartition:
    """One node's part of one variable, or of its missing-value indicator."""

    node: NodeSummary
    row_count: int
    association: NodeStatistics | OverallTest | None
    margins: NodeMargins  # used if there is no `association`
    levels: tuple[Level, ...] = ()
    level_counts: tuple[int, ...] = ()


def combine_summaries(
    summaries: Mapping[str, Any],
    settings: Settings,
    absent: Sequence[str] = (),
    refusals: Mapping[str, str] | None = None,
) -> Screening:
    """Screen across nodes, from each one's `summarize(table, settings)`.

    Unless something was withheld or private, the answer is that of `screen` with a group for each
    node. A malformed summary is left out. The notes name it, the `absent` nodes, the reasons of
    those that refused, and what was withheld. `groups` lists the nodes that took part.
    """
    settings = replace(settings, by=settings.by or "node", partitions=None, figures=False)
    nodes, exclusions = _check_summaries(summaries, settings)
    notes = list(describe_excluded_nodes(absent, {**(refusals or {}), **exclusions}))
    if not nodes:
        raise InputError(" ".join(["no node sent a summary that can be used.", *notes]))
    if all(node.has_constant_target for node in nodes.values()):
        message = (
            f"no node has two values of {settings.target!r} that each reach its minimum count."
        )
        raise InputError(" ".join([message, *notes]))

    target = _combine_targets(nodes, settings)
    names = dict.fromkeys(name for node in nodes.values() for name in node.variables)
    for name in (*(settings.features or ()), *settings.categorical):
        if name not in names and name not in settings.roles:
            raise InputError(f"no node screened a column {name!r}")
    evidence = [_combine_variable(name, nodes, target, settings, notes) for name in names]
    notes += describe_omissions(nodes, list(names), settings)
    notes += describe_group_count(len(nodes), settings)
    row_count = sum(node.rows for node in nodes.values())
    return build_screening(
        evidence, DesignSummary(target, row_count, tuple(nodes), tuple(notes)), settings
    )


def _check_summaries(
    summaries: Mapping[str, Any], settings: Settings
) -> tuple[dict[str, NodeSummary], dict[str, str]]:
    """The summaries that can be combined, and the reason for excluding each other one."""
    nodes, exclusions = {}, {}
    for name in sorted(summaries):
        try:
            summary = check_summary(summaries[name], settings)
        except InputError as error:
            exclusions[name] = str(error)
            continue
        if summary.rows:
            nodes[name] = summary
        else:
            exclusions[name] = "too few persons in the table, or in each class of the target"
    nodes, mismatched = _split_by_majority(nodes, lambda node: node.has_text_target)
    return nodes, exclusions | dict.fromkeys(mismatched, "the target is not of the others' type")


def _combine_targets(nodes: Mapping[str, NodeSummary], settings: Settings) -> Target:
    varying = [node for node in nodes.values() if not node.has_constant_target]
    if any(node.has_private_classes for node in varying):
        return _PrivateClassTarget(settings.target)
    classes, counts = _merge_levels((node.classes, node.class_counts) for node in nodes.values())
    # A number that has two values at each node may have more in total.
    is_numeric = not (has_text_levels(classes) or settings.target in settings.categorical)
    if not all(node.classes for node in varying) or (is_numeric and len(classes) > 2):
        if names := [name for name, node in nodes.items() if len(node.classes) > 2]:
            raise InputError(f"the target is a number, but {join_names(names)} sent it as classes")
        score_count = max(node.target_score_count for node in varying)
        return Target(settings.target, polynomial_count=score_count)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"the nodes have {len(classes)} classes, and the limit is {MAX_CLASSES}")
    return Target(settings.target, classes, counts)


def _combine_variable(
    name: str, nodes: dict[str, NodeSummary], target: Target, settings: Settings, notes: list[str]
) -> ColumnResult:
    variables = {key: node.variables[name] for key, node in nodes.items() if name in node.variables}
    indicators = {
        key: _build_indicator_partition(nodes[key], variable)
        for key, variable in variables.items()
        if variable.row_count is not None or variable.missingness
    }
    evidence = ColumnResult(
        name,
        missing_rows=sum(variable.missing_rows for variable in variables.values()),
        missingness=_combine_partitions(indicators, (), target, settings)[0],
    )
    if mismatched := _find_type_mismatches(variables):
        notes.append(
            f"Left out {name} from {join_names(mismatched)}: it is not of the others' type."
        )
        variables = {key: v for key, v in variables.items() if key not in mismatched}
    if not any(variable.association for variable in variables.values()):
        reasons = Counter(variable.set_aside for variable in variables.values())
        return replace(evidence, set_aside=reasons.most_common(1)[0][0] or NO_GROUP_VARIES)

    levels, counts = _merge_levels((v.levels, v.level_counts) for v in variables.values())
    if not settings.paper and len(levels) > _MAX_COMBINED_LEVELS:
        return replace(evidence, set_aside=f"over {_MAX_COMBINED_LEVELS:,} categories in all")
    partitions = {
        key: _NodePartition(
            nodes[key],
            variable.row_count,
            variable.association,
            variable.margins,
            variable.levels,
            variable.level_counts,
        )
        for key, variable in variables.items()
        if variable.row_count is not None
    }
    association, groups = _combine_partitions(partitions, levels, target, settings)
    if association is None:
        return replace(evidence, set_aside=NO_GROUP_VARIES)
    if any(variable.all_levels_test for variable in variables.values()):
        tests = [
            variables[key].all_levels_test or _reduce_to_overall_test(partition, settings)
            for key, partition in partitions.items()
        ]
        overall = combine_overall_tests([test for test in tests if test is not None]) or association
        association = replace(overall, scores=association.scores)
    evidence = replace(
        evidence, type=_combine_types(variables.values(), levels), association=association
    )
    if groups is None:
        return evidence
    return replace(evidence, levels=levels, level_counts=counts, groups=groups)


def _build_indicator_partition(node: NodeSummary, variable: NodeVariable) -> _NodePartition:
    counts = np.array([[node.rows - variable.missing_rows, variable.missing_rows]], float)
    margins = NodeMargins(float(compute_rank_variance(counts)[0]), node.target_variance)
    return _NodePartition(node, node.rows, variable.missingness, margins)


def _find_type_mismatches(variables: dict[str, NodeVariable]) -> list[str]:
    """The nodes in a minority on whether the variable is categorical, or its levels are text."""
    typed = {key: v for key, v in variables.items() if v.type or v.levels}
    typed, mismatched = _split_by_majority(
        typed, lambda v: bool(v.levels) or v.type == "categorical"
    )
    labelled = {key: v for key, v in typed.items() if v.levels}
    return mismatched + _split_by_majority(labelled, lambda v: has_text_levels(v.levels))[1]


def _combine_partitions(
    partitions: dict[str, _NodePartition],
    levels: tuple[Level, ...],
    target: Target,
    settings: Settings,
) -> tuple[AssociationResult | None, PartitionStatistics | None]:
    """Combine the LP statistics, or the overall tests if any node sent no more than that."""
    if isinstance(target, _PrivateClassTarget) or any(
        isinstance(partition.association, OverallTest) for partition in partitions.values()
    ):
        tests = [_reduce_to_overall_test(partition, settings) for partition in partitions.values()]
        return combine_overall_tests([test for test in tests if test is not None]), None
    if not any(partition.association for partition in partitions.values()):
        return None, None
    groups = _align_statistics(partitions, levels, target, settings)
    return combine_groups(groups, settings), groups


def _reduce_to_overall_test(partition: _NodePartition, settings: Settings) -> OverallTest | None:
    if not isinstance(partition.association, NodeStatistics):
        return partition.association
    node = partition.node
    target = Target(settings.target, node.classes, node.class_counts, node.target_score_count)
    group = _align_statistics({"": partition}, partition.levels, target, settings)
    association = combine_groups(group, replace(settings, method="fixed"))
    return None if association is None else OverallTest.from_association(association)


def _align_statistics(
    partitions: dict[str, _NodePartition],
    levels: tuple[Level, ...],
    target: Target,
    settings: Settings,
) -> PartitionStatistics:
    """Index every node's statistics by the combined `levels` and the combined target's classes."""
    has_contrasts = bool(levels) and not settings.paper
    score_count = len(levels) - 1 if has_contrasts else settings.m
    shape = (1 if settings.paper else 3, len(partitions), score_count, target.scores)
    arrays = np.full(shape, np.nan)
    margins = np.zeros((len(partitions), MARGIN_COUNT))
    x_counts, y_counts = (
        np.zeros((len(partitions), len(labels))) for labels in (levels, target.classes)
    )
    for index, partition in enumerate(partitions.values()):
        node, statistics = partition.node, partition.association
        level_indices = _index_levels(partition.levels, levels)
        class_indices = _index_levels(node.classes if target.classes else (), target.classes)
        x_counts[index, level_indices] = partition.level_counts
        class_counts = getattr(statistics or partition.margins, "class_counts", ())
        if target.classes and node.classes:
            # Without its own counts, a variable is taken to have the node's class proportions.
            scaled_counts = np.array(node.class_counts) * partition.row_count / node.rows
            y_counts[index, class_indices] = class_counts or scaled_counts
        if not isinstance(statistics, NodeStatistics):
            margins[index, X_VARIANCE] = partition.margins.x_variance
            margins[index, Y_VARIANCE] = partition.margins.y_variance
            continue
        # Every level but the first has a contrast.
        j = level_indices[1:] - 1 if has_contrasts else np.arange(score_count)
        k = class_indices[1:] - 1 if target.classes else np.arange(node.target_score_count)
        arrays[:, index, j[:, None], k] = statistics.arrays
        margins[index] = statistics.margins
    row_counts = np.array([partition.row_count for partition in partitions.values()], float)
    if settings.paper:
        return PartitionStatistics(tuple(partitions), row_counts, arrays[0])
    lp, variance, non_normality = arrays
    return PartitionStatistics(
        tuple(partitions),
        row_counts,
        lp,
        variance,
        non_normality,
        margins,
        x_counts if len(levels) > 2 else None,
        y_counts if len(target.classes) > 2 else None,
    )


def _combine_types(variables: Iterable[NodeVariable], levels: tuple[Level, ...]) -> Kind:
    if len(levels) > 2:
        return "categorical"
    # `Kind` lists the types from the narrowest to the widest.
    return max((v.type for v in variables if v.type), key=get_args(Kind).index)


def _merge_levels(
    node_levels: Iterable[tuple[tuple[Level, ...], tuple[int, ...]]],
) -> tuple[tuple[Level, ...], tuple[int, ...]]:
    """The union of the levels, sorted as each node sorts its own, with their total counts."""
    totals: Counter[Level] = Counter()
    for levels, counts in node_levels:
        totals.update(dict(zip(levels, counts, strict=True)))
    ordered = sorted(totals, key=lambda level: (level is None, level))
    return tuple(ordered), tuple(totals[level] for level in ordered)


def _index_levels(node_levels: tuple[Level, ...], all_levels: tuple[Level, ...]) -> Ints:
    """The combined index of each of a node's levels."""
    indices = {level: index for index, level in enumerate(all_levels)}
    return np.array([indices[level] for level in node_levels], np.intp)


def _split_by_majority(
    items: dict[str, Item], key: Callable[[Item], object]
) -> tuple[dict[str, Item], list[str]]:
    """The items with the most frequent value of `key`, and the names of the others."""
    frequencies = Counter(map(key, items.values()))
    majority_value = max(frequencies, key=frequencies.__getitem__, default=None)
    majority = {name: item for name, item in items.items() if key(item) == majority_value}
    return majority, [name for name in items if name not in majority]
