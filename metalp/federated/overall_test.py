"""A variable's test of association at one node, without its LP statistics, and their combination.

It is all that a node sends about categories whose labels are private: a statistic for each
category would describe that category's persons even without its label.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from scipy import special

from metalp.analysis.inference import AssociationResult

_MIN_P_VALUE = 1e-300  # a p-value that underflows to 0 has no χ² quantile


@dataclass(frozen=True)
class OverallTest:
    n: int
    p: float
    effect: float  # may be negative, so that the mean over many nodes is unbiased

    @classmethod
    def from_association(cls, association: AssociationResult) -> "OverallTest":
        excess = sum(score.estimate**2 - 1 / association.n for score in association.scores)
        return cls(
            association.n, float(association.p), float(association.effect or min(0.0, excess))
        )


def combine_overall_tests(tests: Sequence[OverallTest]) -> AssociationResult | None:
    """Fisher's method, with each node's degrees of freedom in proportion to its rows (Lancaster).

    Summing the tests' own χ² statistics would not serve exact or clustered tests, and one
    discrete p-value of 1 would outweigh the evidence of several nodes.
    """
    if not tests:
        return None
    row_count, df = sum(test.n for test in tests), 2 * len(tests)
    quantiles = [special.chdtri(df * t.n / row_count, max(t.p, _MIN_P_VALUE)) for t in tests]
    p = float(special.chdtrc(df, sum(quantiles)))
    effect = sum(test.n * test.effect for test in tests) / row_count
    return AssociationResult(
        (), row_count, max(0.0, effect), p, "the nodes' overall tests, combined"
    )
