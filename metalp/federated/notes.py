"""The notes of a screening across nodes: which nodes, columns and rows are absent from it."""

from collections.abc import Iterator, Mapping, Sequence

from metalp.analysis.result import join_names
from metalp.federated.overall_test import OverallTest
from metalp.federated.validation import NodeSummary
from metalp.settings import Settings


def describe_excluded_nodes(absent: Sequence[str], reasons: Mapping[str, str]) -> Iterator[str]:
    if absent:
        yield f"No answer from {', '.join(absent)}."
    for reason, node_names in _group_nodes_by_text(reasons).items():
        yield f"Left out {node_names}: {reason.rstrip('.')}{'' if reason[-1:] == '?' else '.'}"


def describe_omissions(
    nodes: Mapping[str, NodeSummary], variable_names: Sequence[str], settings: Settings
) -> Iterator[str]:
    """What the nodes that took part did not send."""
    yield from _describe_rows_without_target(nodes)
    absent_columns, withheld_columns = {}, {}
    for key, node in nodes.items():
        absent_columns[key] = join_names([n for n in variable_names if n not in node.variables])
        withheld_columns[key] = join_names([n for n, v in node.variables.items() if v.withheld])
    for columns, node_names in _group_nodes_by_text(absent_columns).items():
        yield f"{node_names} had no column {columns}."
    if keys := [key for key, node in nodes.items() if node.classes_withheld]:
        yield f"{join_names(keys)} withheld the rows of a rare class of the target."
    if items := [f"{c} at {n}" for c, n in _group_nodes_by_text(withheld_columns).items()]:
        text = join_names(items, "; ")
        yield f"Withheld in whole or part, for describing too few persons: {text}."
    yield from _describe_private_labels(nodes, settings)
    if settings.cluster is not None and not settings.paper and len(nodes) > 1:
        yield f"The tests assume that no value of {settings.cluster} occurs at several nodes."


def _describe_rows_without_target(nodes: Mapping[str, NodeSummary]) -> Iterator[str]:
    if count := sum(node.rows_without_target or 0 for node in nodes.values()):
        total = count + sum(node.rows for node in nodes.values())
        yield f"Left out {count:,} of {total:,} rows that have no target."
    if keys := [key for key, node in nodes.items() if node.rows_without_target is None]:
        yield f"Left out rows that have no target at {join_names(keys)}, too few to be counted."


def _describe_private_labels(nodes: Mapping[str, NodeSummary], settings: Settings) -> Iterator[str]:
    names = {
        name: None
        for node in nodes.values()
        for name, variable in node.variables.items()
        if isinstance(variable.association, OverallTest)
    }
    if not names:
        return
    if any(node.has_private_classes and not node.has_constant_target for node in nodes.values()):
        subject = f"The classes of {settings.target} are private, so every variable has"
    else:
        subject = f"The categories of {join_names(list(names))} are private, so each has"
    yield f"{subject} only an overall test. A table's owner can send them with --share-labels."


def _group_nodes_by_text(text_by_node: Mapping[str, str]) -> dict[str, str]:
    """Each distinct non-empty text, with the formatted list of its nodes."""
    nodes_by_text: dict[str, list[str]] = {}
    for name, text in sorted(text_by_node.items()):
        if text:
            nodes_by_text.setdefault(text, []).append(name)
    return {text: join_names(names) for text, names in nodes_by_text.items()}
