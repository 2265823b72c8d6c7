"""Text and number formats that the terminal, the figures and the HTML report share."""

from metalp.analysis.inference import Score
from metalp.analysis.result import Ranking, Variable
from metalp.data.columns import format_level

_METHOD_NAMES = {"fixed": "fixed effects", "dl": "DerSimonian–Laird", "reml": "REML"}


def format_headline(result: Ranking) -> str:
    count, target = len(result.selected), result.target.name
    verb = "differs" if 1 in (count, len(result)) else "differ"
    return f"{count:,} of {_format_count(len(result), 'variable')} {verb} with {target}"


def format_method(result: Ranking) -> str:
    settings, target = result.settings, result.target
    classes = zip(target.classes, target.counts, strict=True)
    class_counts = ", ".join(f"{format_level(value)}: {count:,}" for value, count in classes)
    target_type = "a numeric target" if target.kind == "number" else "unnamed classes"
    parts = [f"{_format_count(result.rows, 'row')} ({class_counts or target_type})"]
    method = _METHOD_NAMES[settings.method]
    if result.groups:
        groups = _format_count(len(result.groups), "group")
        if result.variables and not any(variable.lp for variable in result):
            method = "their overall tests"
        parts.append(f"{groups} by {settings.by}, combined by {method}")
    elif settings.partitions and settings.paper:
        partitions = _format_count(settings.partitions, "random partition")
        parts.append(f"{partitions}, combined by {method}")
    if settings.cluster:
        parts.append(f"clustered by {settings.cluster}")
    if settings.paper:
        parts.append(
            f"the paper's recipe: selected if any {settings.level:.0%} interval excludes 0"
        )
    else:
        parts.append(f"selected at a false discovery rate of {100 * settings.alpha:g}%")
    return "; ".join(parts) + "."


def format_p_value(p: float) -> str:
    if p < 1e-300:
        return "<1e-300"
    return f"{p:.3f}" if p >= 0.001 else f"{p:.0e}"


def format_effect(effect: float) -> str:
    return f"{effect:.4f}" if effect >= 1e-4 or not effect else f"{effect:.0e}"


def get_leading_score(variable: Variable) -> Score | None:
    """The score that contributes most to the effect; None if there is only an overall test."""
    return max(variable.lp, key=lambda score: score.strength, default=None)


def get_leading_i2(variable: Variable) -> float | None:
    score = get_leading_score(variable)
    heterogeneity = score and score.heterogeneity
    return heterogeneity.I2 if heterogeneity and heterogeneity.partitions > 1 else None


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
