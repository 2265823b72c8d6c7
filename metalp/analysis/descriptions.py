"""The `differs` text: how the distribution of a variable depends on the target."""

import numpy as np

from metalp.analysis.column_analysis import ColumnResult
from metalp.analysis.design import Target
from metalp.analysis.inference import AssociationResult
from metalp.arrays import Floats
from metalp.data.columns import Level, format_level
from metalp.statistics.score_functions import build_polynomial_basis, compute_pearson_residuals

_MAX_NAMED_LEVELS = 3
# The share of a row of ΣLP² that the target's first score needs for "where it is high".
_MONOTONE_SHARE = 0.8
# A shift or a change of scale alone keeps LP_j²/(2j + 1) below that of LP1 or LP2.
_SHAPE_MARGIN = 1.5
# Without the rows, LP2 shows spread only if LP1² is below this share of LP2²: a shift moves both.
_NEGLIGIBLE_SHIFT = 0.1


def describe_association(evidence: ColumnResult, target: Target, *, paper: bool) -> str:
    phrases = []
    if evidence.describes_values:
        phrases.append(_describe_values(evidence, target, paper=paper))
    if evidence.describes_missingness and evidence.missingness and evidence.missingness.scores:
        phrases.append(describe_missingness(evidence.missingness, target))
    return "; ".join(phrases)


def describe_missingness(association: AssociationResult, target: Target) -> str:
    direction = _find_direction(_build_matrix(association, target)[0], target)
    if association.varies_by_group:
        return f"missing at a rate whose relation to {target.name} differs by group"
    if direction is None:
        return f"missing at a rate that differs with {target.name}"
    return f"missing {'more' if direction[0] else 'less'} often {direction[1]}"


def _describe_values(evidence: ColumnResult, target: Target, *, paper: bool) -> str:
    association = evidence.association
    assert association is not None
    if association.varies_by_group:
        return f"its relation to {target.name} differs by group"
    if len(evidence.levels) > 2 and (paper or _has_local_levels(association)):
        return "categories: their mix differs"
    if evidence.levels:
        return _describe_levels(evidence, association, target)

    lp, significant_orders = _build_matrix(association, target, 2), association.significant_orders
    location = _find_direction(lp[0], target) if 1 in significant_orders else None
    squares = np.sum(lp**2, axis=1)
    spread = None
    if evidence.spread_differences:
        (difference,) = evidence.spread_differences
        spread = difference.is_wider, _name_class(target, difference.class_index)
    elif evidence.spread_differences is None and 2 in significant_orders:
        is_unshifted = squares[0] < _NEGLIGIBLE_SHIFT * squares[1]
        spread = _find_direction(lp[1], target) if is_unshifted else None

    phrases = []
    if location:
        phrases.append(f"location: {'higher' if location[0] else 'lower'} {location[1]}")
    if spread:
        where = "" if location and location[1] == spread[1] else f" {spread[1]}"
        phrases.append(f"spread: {'wider' if spread[0] else 'narrower'}{where}")
    scaled = squares / (2 * np.arange(1, len(lp) + 1) + 1)
    shape = max((scaled[j - 1] for j in significant_orders if j > 2), default=0)
    if not phrases or shape > _SHAPE_MARGIN * scaled[:2].max():
        phrases.append("shape differs")
    return "; ".join(phrases)


def _has_local_levels(association: AssociationResult) -> bool:
    """Whether most of the effect is in contrasts between levels that only some groups have."""
    local = sum(score.strength for score in association.scores if score.n < association.n / 2)
    return local > sum(score.strength for score in association.scores) / 2


def _describe_levels(evidence: ColumnResult, association: AssociationResult, target: Target) -> str:
    proportions = np.array(evidence.level_counts) / sum(evidence.level_counts)
    lp = _build_matrix(association, target, len(evidence.levels) - 1)
    region = _find_region(compute_pearson_residuals(lp.T, proportions).T, target)
    if region is None:
        return "categories: their mix differs"
    excess, where = region
    order = np.argsort(-abs(excess), kind="stable")
    notable = order[abs(excess[order]) >= abs(excess).max() / 3]
    phrases = []
    for word, sign in (("more", 1), ("less", -1)):
        if names := [format_level(evidence.levels[i]) for i in notable if sign * excess[i] > 0]:
            phrases.append(f"{word} often {', '.join(names[:_MAX_NAMED_LEVELS])}")
    return f"categories: {' and '.join(phrases)} {where}"


def _find_direction(lp: Floats, target: Target) -> tuple[bool, str] | None:
    """Whether one score of X is high or low in the target's region where it deviates most."""
    region = _find_region(lp[None], target)
    return None if region is None else (bool(region[0][0] > 0), region[1])


def _find_region(lp: Floats, target: Target) -> tuple[Floats, str] | None:
    """The region of the target in which the rows of `lp` deviate most, and their deviations."""
    if len(target.classes) == 2:
        return lp[:, 0], _name_class(target, 1)
    squares = np.sum(lp**2, axis=0)
    if target.classes:
        by_class = compute_pearson_residuals(lp, np.array(target.counts) / sum(target.counts))
    elif squares[0] >= _MONOTONE_SHARE * squares.sum():
        return lp[:, 0], f"where {target.name} is high"
    elif len(target.discrete_counts) == target.scores + 1:
        basis = build_polynomial_basis(np.array([target.discrete_counts], float), target.scores)
        by_class = lp @ (basis.scores[0] * np.sqrt(basis.proportions[0]))
    elif (k := int(squares.argmax())) < 2:
        return lp[:, k], f"where {target.name} is {'far from its median' if k else 'high'}"
    else:
        return None
    index = int(np.sum(by_class**2, axis=0).argmax())
    return by_class[:, index], _name_class(target, index)


def _name_class(target: Target, index: int) -> str:
    values: tuple[Level, ...] = target.classes or target.discrete_values
    return f"where {target.name} is {format_level(values[index]) if values else 'high'}"


def _build_matrix(association: AssociationResult, target: Target, min_rows: int = 0) -> Floats:
    lp = np.zeros((max(min_rows, *(score.j for score in association.scores)), target.scores))
    for score in association.scores:
        lp[score.j - 1, score.k - 1] = score.estimate
    return lp
