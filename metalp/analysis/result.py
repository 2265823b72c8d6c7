"""The result of a screening: adjusted p-values, the ranking, descriptions and notes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from metalp.analysis.column_analysis import ColumnResult, merge_missingness
from metalp.analysis.descriptions import describe_association, describe_missingness
from metalp.analysis.design import DesignSummary, Target
from metalp.analysis.inference import AssociationResult, Score
from metalp.data.columns import format_level
from metalp.settings import Settings
from metalp.statistics.hypothesis_tests import adjust_benjamini_hochberg
from metalp.statistics.partitions import PartitionStatistics

FORMAT_VERSION = 1
# The columns of `to_pandas` and of variables.csv.
VARIABLE_FIELDS = ("name", "type", "n", "effect", "p", "p_adjusted", "selected", "differs", "test")
_MAX_NAMES_PER_NOTE = 8


@dataclass(frozen=True)
class Variable:
    name: str
    type: str
    n: int  # rows used
    effect: float
    p: float
    p_adjusted: float
    selected: bool
    differs: str  # in words; empty unless selected
    pooled_disagrees: bool  # the pooled result contradicts the groups' (Simpson's paradox)
    evidence: ColumnResult = field(repr=False)

    @cached_property
    def lp(self) -> tuple[Score, ...]:
        assert self.evidence.association is not None
        return tuple(self.evidence.association.scores)

    @property
    def test(self) -> str:
        """The name of the test that gave `p`."""
        assert self.evidence.association is not None
        return self.evidence.association.test


@dataclass(frozen=True)
class Missingness:
    """The test of a column's missing-value indicator against the target."""

    name: str
    rows: int
    p: float
    p_adjusted: float
    predicts: bool
    differs: str


@dataclass(frozen=True, repr=False)
class Ranking:
    """The data of a `Screening`, which `metalp.report` renders."""

    variables: tuple[Variable, ...]  # most important first
    set_aside: dict[str, str]  # column name: reason
    missingness: tuple[Missingness, ...]
    notes: tuple[str, ...]
    target: Target
    rows: int
    groups: tuple[str, ...]
    settings: Settings
    # Screens the named columns again with `figures=True`. It references the input table.
    rescreen: Callable[[tuple[str, ...]], "Ranking"] | None = field(
        default=None, compare=False, kw_only=True
    )

    def __getitem__(self, name: str) -> Variable:
        if name in self.set_aside and name not in self:
            raise KeyError(f"{name!r} was set aside: {self.set_aside[name]}")
        return self._variables_by_name[name]

    def __contains__(self, item: object) -> bool:
        if isinstance(item, Variable):
            return self.get(item.name) is item
        return item in self._variables_by_name

    def __iter__(self) -> Iterator[Variable]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled result excludes the input table."""
        return vars(self) | {"rescreen": None}

    def __repr__(self) -> str:
        return f"<Screening of {len(self.variables)} variables; selected: {self.selected}>"

    @property
    def selected(self) -> list[str]:
        return [variable.name for variable in self.variables if variable.selected]

    @cached_property
    def _variables_by_name(self) -> dict[str, Variable]:
        return {variable.name: variable for variable in self.variables}

    def get(self, name: str) -> Variable | None:
        """The variable with this name, or None if it was not screened."""
        return self._variables_by_name.get(name)

    def drop_data(self) -> Self:
        """A copy that does not reference the input table."""
        return replace(self, rescreen=None)

    def to_pandas(self) -> Any:
        """The ranking as a DataFrame, with one row for each variable, most important first."""
        import pandas

        rows = [[getattr(variable, name) for name in VARIABLE_FIELDS] for variable in self]
        return pandas.DataFrame(rows, columns=VARIABLE_FIELDS)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        classes = [format_level(value) for value in self.target.classes]
        return {
            "format_version": FORMAT_VERSION,
            "target": {"name": self.target.name, "type": self.target.kind, "classes": classes},
            "rows": self.rows,
            "groups": len(self.groups) or None,
            "variables": [self._serialize_variable(variable) for variable in self.variables],
            "set_aside": [
                {"name": name, "reason": reason} for name, reason in self.set_aside.items()
            ],
            "missingness": [asdict(entry) for entry in self.missingness],
            "notes": list(self.notes),
            "settings": {
                name: list(value) if isinstance(value, tuple) else value
                for name, value in asdict(self.settings).items()
                if name != "figures"
            },
        }

    def _serialize_variable(self, variable: Variable) -> dict[str, Any]:
        evidence = variable.evidence
        pooled = None
        if evidence.ungrouped is not None:
            pooled = {
                "p": evidence.ungrouped.p,
                "disagrees": variable.pooled_disagrees,
                "lp": [
                    self._serialize_score(score, evidence) for score in evidence.ungrouped.scores
                ],
            }
        return {
            **{name: getattr(variable, name) for name in VARIABLE_FIELDS},
            "lp": [self._serialize_score(score, evidence) for score in variable.lp],
            "pooled": pooled,
        }

    def _serialize_score(self, score: Score, evidence: ColumnResult) -> dict[str, Any]:
        low, high = score.distribution.interval(self.settings.level)
        contrast = evidence.levels and not self.settings.paper
        found = score.heterogeneity
        return {
            "j": score.j,
            "k": score.k,
            "level": format_level(evidence.levels[score.j]) if contrast else None,
            "class": format_level(self.target.classes[score.k]) if self.target.classes else None,
            "estimate": score.estimate,
            "se": score.se,
            "df": score.distribution.df if math.isfinite(score.distribution.df) else None,
            "ci_low": low,
            "ci_high": high,
            "p": score.p,
            "n": score.n,
            **{key: getattr(found, key, None) for key in ("partitions", "tau2", "Q", "Q_p", "I2")},
            "I2_after": getattr(found, "I2_after", None) if self.settings.paper else None,
        }


def rank_variables(
    columns: Iterable[ColumnResult], outline: DesignSummary, settings: Settings
) -> Ranking:
    columns = [merge_missingness(evidence) for evidence in columns]
    target = outline.target
    adjusted = _adjust_p_values({e.name: e.association for e in columns})
    pooled = _adjust_p_values({e.name: e.ungrouped for e in columns})
    variables = []
    for evidence in columns:
        if (association := evidence.association) is None:
            continue
        assert evidence.type is not None
        name = evidence.name
        # The paper selects a variable when any of its intervals excludes zero.
        selection_p = adjusted[name]
        if settings.paper:
            selection_p = min((score.p for score in association.scores), default=association.p)
        selected = selection_p < settings.alpha
        if evidence.set_aside is not None and not selected:  # only its missingness was tested
            continue
        variables.append(
            Variable(
                name=name,
                type=evidence.type,
                n=association.n,
                effect=association.effect,
                p=association.p,
                p_adjusted=adjusted[name],
                selected=selected,
                differs=_describe_difference(evidence, target, settings) if selected else "",
                pooled_disagrees=pooled.get(name, 1) < settings.alpha
                and bool(_find_simpson_paradox(evidence)),
                evidence=evidence,
            )
        )
    # p-values underflow on big tables, so they only break ties.
    variables.sort(key=lambda v: (not v.selected, -v.effect, v.p))

    adjusted = _adjust_p_values({e.name: e.missingness for e in columns})
    missingness = []
    for evidence in columns:
        if (association := evidence.missingness) is not None:
            p_adjusted = adjusted[evidence.name]
            predicts = p_adjusted < settings.alpha
            description = _describe_missingness(association, target) if predicts else ""
            missingness.append(
                Missingness(
                    evidence.name,
                    evidence.missing_rows,
                    association.p,
                    p_adjusted,
                    predicts,
                    description,
                )
            )

    ranked_names = {variable.name for variable in variables}
    set_aside = {e.name: e.set_aside for e in columns if e.set_aside and e.name not in ranked_names}
    notes = (*_generate_notes(variables, missingness, set_aside, settings), *outline.notes)
    return Ranking(
        tuple(variables),
        set_aside,
        tuple(missingness),
        notes,
        target,
        outline.rows,
        outline.groups,
        settings,
    )


def _describe_difference(evidence: ColumnResult, target: Target, settings: Settings) -> str:
    if not evidence.describes_values and evidence.missingness:
        return _describe_missingness(evidence.missingness, target)
    if evidence.association and evidence.association.scores:
        return describe_association(evidence, target, paper=settings.paper)
    # An overall test has no direction.
    return (
        "categories: their mix differs"
        if evidence.type == "categorical"
        else "distribution differs"
    )


def _describe_missingness(association: AssociationResult, target: Target) -> str:
    if association.scores:
        return describe_missingness(association, target)
    return f"missing more often in some classes of {target.name}"


def _adjust_p_values(associations: dict[str, AssociationResult | None]) -> dict[str, float]:
    p = {
        name: association.p for name, association in associations.items() if association is not None
    }
    return dict(zip(p, adjust_benjamini_hochberg(list(p.values())), strict=True))


def _find_simpson_paradox(evidence: ColumnResult) -> Score | None:
    """A leading pooled statistic that the groups reverse, or mostly remove."""
    within, pooled, groups = evidence.association, evidence.ungrouped, evidence.groups
    if within is None or pooled is None or groups is None:
        return None
    largest = max(within.scores, key=lambda score: score.strength)
    for whole in (pooled.most_significant_score, pooled.find_matching_score(largest)):
        if whole is None or whole.p >= 0.05 or (part := within.find_matching_score(whole)) is None:
            continue
        # The random-effects mean can be imprecise, so the row-weighted mean must agree.
        by_rows = float(np.nansum(groups.lp[:, whole.j - 1, whole.k - 1] * groups.n)) / part.n
        remaining = max(part.estimate / whole.estimate, by_rows / whole.estimate)
        is_attenuated = remaining < (0 if part.p < 0.05 else 0.5)
        if is_attenuated and abs(by_rows - whole.estimate) > 2 * whole.se:
            return whole
    return None


def _generate_notes(
    variables: list[Variable],
    missingness: list[Missingness],
    set_aside: dict[str, str],
    settings: Settings,
) -> Iterator[str]:
    for variable in variables:
        evidence = variable.evidence
        if (
            variable.pooled_disagrees
            and evidence.association
            and (pooled := _find_simpson_paradox(evidence))
        ):
            within = evidence.association.find_matching_score(pooled)
            assert within is not None
            low, high = within.distribution.interval(settings.level)
            what = f"LP{pooled.j}"
            if len(evidence.levels) > 2 and not settings.paper:
                what = f"the LP of {format_level(evidence.levels[pooled.j])}"
            yield (
                f"The pooled data say otherwise about {variable.name} (Simpson's paradox): "
                f"{what} is {pooled.estimate:+.3f} with {settings.by} ignored, but "
                f"{within.estimate:+.3f} ({low:+.3f} to {high:+.3f}) within the groups."
            )
    for entry in missingness:
        if entry.predicts:
            yield f"Being missing predicts the target: {entry.name} is {entry.differs}."
    if set_aside:
        yield "Set aside: " + ", ".join(f"{n} ({reason})" for n, reason in set_aside.items()) + "."
    pooled_levels = [
        f"{v.name} ({v.evidence.levels_pooled:,})" for v in variables if v.evidence.levels_pooled
    ]
    if pooled_levels:
        yield f"Rare categories were pooled in {join_names(pooled_levels)}."
    names_by_omission: dict[str, list[str]] = {}
    for variable in variables:
        split = variable.evidence.groups
        if split is None and settings.paper and settings.partitions:
            split = variable.evidence.random
        if split is not None and (omission := _describe_unused_partitions(split)):
            names_by_omission.setdefault(omission, []).append(variable.name)
    if names_by_omission:
        descriptions = [
            f"{omission} for {join_names(names)}" for omission, names in names_by_omission.items()
        ]
        text = join_names(descriptions, "; ")
        yield f"Left out where the variable or the target is constant: {text}."


def _describe_unused_partitions(split: PartitionStatistics) -> str:
    unused = ~split.used
    if not unused.any():
        return ""
    return f"{unused.sum():,} of {len(split.n):,} partitions ({int(split.n[unused].sum()):,} rows)"


def join_names(names: list[str], separator: str = ", ") -> str:
    more = len(names) - _MAX_NAMES_PER_NOTE
    return separator.join(names[:_MAX_NAMES_PER_NOTE]) + (f" and {more:,} more" if more > 0 else "")
