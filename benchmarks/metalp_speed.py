"""CPU time of `metalp.screen` on a pandas frame, beside SciPy's `rankdata` and QR in the same run.

python benchmarks/metalp_speed.py [--seed S] [--repeats R] [--only TEXT]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from metalp_tables import TARGET, compute_scipy_lp, hotel_searches

import metalp
from metalp.execution.local import single_threaded_blas

LONG_ROWS, LONG_COLUMNS = 1_000_000, 20
SHORT_ROWS, SHORT_COLUMNS = 200, 5000


@dataclass(frozen=True)
class Case:
    title: str
    frame: pd.DataFrame
    y: Any
    groups: Any = None
    options: dict[str, Any] = field(default_factory=dict)


def generate_cases(seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(hotel_searches(LONG_ROWS, seed, LONG_COLUMNS))
    y = frame.pop(TARGET).to_numpy()
    codes = {"categorical": [name for name in frame if name.startswith("country")]}
    groups = rng.integers(20, size=LONG_ROWS)
    yield Case("1,000,000 × 20, 20 groups, paper", frame, y, groups, {"paper": True})
    yield Case("1,000,000 × 20", frame, y, options=codes)
    yield Case("1,000,000 × 20, numeric target", frame, rng.normal(3 * y), options=codes)
    yield Case("1,000,000 × 20, equal classes", frame, rng.integers(2, size=LONG_ROWS))
    normal = pd.DataFrame(rng.normal(size=(LONG_COLUMNS, LONG_ROWS)).T)
    yield Case("1,000,000 × 20, all continuous", normal, y)
    blocks = np.arange(100_000) // 100
    yield Case("100,000 × 20, 1,000 groups", frame[:100_000], y[:100_000], blocks)

    y = rng.integers(2, size=SHORT_ROWS)
    normal = pd.DataFrame(rng.normal(size=(SHORT_ROWS, SHORT_COLUMNS)))
    yield Case("200 × 5,000, continuous", normal, y)
    mixed = pd.DataFrame(hotel_searches(SHORT_ROWS, seed, SHORT_COLUMNS)).drop(columns=TARGET)
    yield Case("200 × 5,000, mixed", mixed, y)
    yield Case("200 × 5,000, continuous, numeric target", normal, rng.normal(size=SHORT_ROWS))
    yield Case("200 × 5,000, continuous, 5 positives", normal, (np.arange(SHORT_ROWS) < 5) + 0)


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def compare_with_scipy(case: Case, repeats: int) -> None:
    """SciPy is given each group's arrays ready-made, and computes the estimates only."""
    subsets: list[Any] = [slice(None)]
    if case.groups is not None:
        subsets = list(pd.Series(case.groups).groupby(case.groups).indices.values())
    columns = [np.ascontiguousarray(case.frame[name]) for name in case.frame]
    samples = [(x[rows], case.y[rows]) for x in columns for rows in subsets]

    def run_scipy() -> None:
        with np.errstate(invalid="ignore", divide="ignore"):
            for x, y in samples:
                compute_scipy_lp(x, y)

    def run_metalp() -> None:
        metalp.screen(case.frame, case.y, case.groups, workers=1, **case.options)

    times = [
        (measure_cpu_seconds(run_scipy), measure_cpu_seconds(run_metalp)) for _ in range(repeats)
    ]
    scipy_ns, metalp_ns = np.min(times, axis=0) * 1e9 / case.frame.size
    print(
        f"{case.title:<42}{scipy_ns:>9.1f}{metalp_ns:>9.1f}{scipy_ns / metalp_ns:>8.1f}×",
        flush=True,
    )


def check_agreement(seed: int) -> None:
    table = hotel_searches(50_000, seed, 10)
    y = table.pop(TARGET)
    result = metalp.screen(table, y)
    for name, x in table.items():
        np.testing.assert_allclose(
            [s.estimate for s in result[name].lp], compute_scipy_lp(x, y), atol=1e-9
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2016)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    parser.add_argument("--only", default="", help="run the cases whose title contains this text")
    arguments = parser.parse_args()
    # Once a large block has been freed, the allocator keeps its pages. Until then SciPy spends
    # half its time on page faults, which would inflate the first ratios.
    np.ones(3_000_000)
    check_agreement(arguments.seed)
    print(f"{'ns of CPU per cell':<42}{'SciPy':>9}{'MetaLP':>9}{'ratio':>9}")
    for case in generate_cases(arguments.seed):
        if arguments.only in case.title:
            compare_with_scipy(case, arguments.repeats)


if __name__ == "__main__":
    with single_threaded_blas():
        main()
