"""An exact upper bound on a p-value that is too small for a permutation test to resolve."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from metalp.arrays import Floats

_MAX_ENDPOINTS = 32  # of interior intervals. Trying fewer intervals keeps the bound valid.


def bound_tail(table: NDArray[np.int64], *, x_ordered: bool, y_ordered: bool) -> float:
    """A valid p-value for the most overrepresented block of a (y values, x values) table of counts.

    A block is a class, or a tail of an ordered Y, by a level or an interval of X. Its count is
    hypergeometric, and Bonferroni's correction accounts for the search.
    """
    by_class = table
    if y_ordered and len(table) > 2:
        lower_tails = table.cumsum(axis=0)[:-1]
        by_class = np.vstack([lower_tails, table.sum(axis=0) - lower_tails])
    elif len(table) == 2:  # an excess of one class is a deficit of the other
        by_class = table[[table.sum(axis=1).argmin()]]
    x_counts = table.sum(axis=0)
    scan = _scan_intervals if x_ordered else _scan_levels
    return min(1.0, len(by_class) * min(scan(counts, x_counts) for counts in by_class))


def _scan_levels(counts: NDArray[np.int64], x_counts: NDArray[np.int64]) -> float:
    """Each level alone, and the set of the levels in which the class occurs."""
    class_size, row_count, is_occupied = int(counts.sum()), int(x_counts.sum()), counts > 0
    single = _bound_hypergeometric(counts, x_counts, class_size, row_count).min() * len(counts)
    union_size = x_counts[is_occupied].sum(keepdims=True)
    union = _bound_hypergeometric(np.array([class_size]), union_size, class_size, row_count)[0]
    # Sets of s levels get the share 2^−s of the error rate.
    set_size = int(is_occupied.sum())
    union *= special.comb(len(counts), set_size) * 2.0**set_size
    return float(2 * min(single, union))


def _scan_intervals(counts: NDArray[np.int64], x_counts: NDArray[np.int64]) -> float:
    """From a given start, the best interval ends at one of the class's rows: few tests count."""
    class_ends, row_ends = np.append(0, counts.cumsum()), np.append(0, x_counts.cumsum())
    class_size, row_count, occupied = int(class_ends[-1]), int(row_ends[-1]), np.flatnonzero(counts)

    def bound_intervals(starts: NDArray[np.intp], stops: NDArray[np.intp]) -> float:
        observed, sizes = class_ends[stops] - class_ends[starts], row_ends[stops] - row_ends[starts]
        return float(_bound_hypergeometric(observed, sizes, class_size, row_count).min())

    zeros, test_count = np.zeros_like(occupied), min(class_size, len(counts))
    tails = min(
        bound_intervals(zeros, occupied + 1), bound_intervals(occupied, zeros + len(counts))
    )
    endpoints = occupied[:: 1 + len(occupied) // _MAX_ENDPOINTS]
    first, last = np.nonzero(endpoints[:, None] <= endpoints)
    interior = bound_intervals(endpoints[first], endpoints[last] + 1)
    return 2 * test_count * min(2 * tails, len(counts) * interior)


def _bound_hypergeometric(
    observed: NDArray[np.int64], sizes: NDArray[np.int64], class_size: int, row_count: int
) -> Floats:
    """P(count ≥ observed) or slightly more: the terms fall faster than a geometric series."""
    cells = np.array(
        [
            observed,
            sizes - observed,
            class_size - observed,
            row_count - sizes - class_size + observed,
        ],
        float,
    )
    log_margins = special.gammaln(sizes + 1) + special.gammaln(row_count - sizes + 1)
    log_margins += special.betaln(class_size + 1, row_count - class_size + 1) + np.log(
        row_count + 1
    )
    probability = np.exp(log_margins - special.gammaln(cells + 1).sum(axis=0))
    ratio = cells[1] * cells[2] / ((cells[0] + 1) * (cells[3] + 1))
    return np.where(ratio < 1, probability / np.maximum(1 - ratio, 1e-12), 1)
