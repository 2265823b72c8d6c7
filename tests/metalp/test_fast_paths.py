"""The paths that exist for speed give what the general path, or the definition, gives."""

import numpy as np
import pytest

import metalp
from metalp.arrays import count_codes
from metalp.statistics.sorting import encode_fixed_point, sort_with_indices
from tests.metalp import reference_implementation as reference


@pytest.mark.parametrize("paper", [False, True])
@pytest.mark.parametrize("target", ["y", "city", "nights", "wide", "gappy"])
def test_batches_equal_one_column_at_a_time(monkeypatch, target, paper):
    rng, table = np.random.default_rng(1), reference.make_mixed_table(300, seed=1)
    table |= {f"normal_{i}": rng.normal(i * table["y"], 1 + table["y"]) for i in range(3)}
    table |= {
        "rare": (rng.random(300) < 0.02).astype(np.int8),
        "halves": rng.integers(2, size=300).astype(np.float32) / 2,
        "sparse": np.where(rng.random(300) < 0.9, np.nan, rng.integers(-3, 3, 300)),
        "infinite": np.where(rng.random(300) < 0.1, np.inf, rng.normal(size=300)),
        "large": rng.integers(10**12, size=300),
        "nullable": [None if i % 7 == 0 else i % 5 for i in range(300)],
        "row_id": np.arange(300),
        "constant": np.ones(300),
        "empty": np.full(300, np.nan),
    }
    batched = metalp.screen(table, target, paper=paper).to_dict()
    monkeypatch.setattr("metalp.execution.local.can_screen_in_batches", lambda *_: False)
    reference.assert_close(batched, metalp.screen(table, target, paper=paper).to_dict(), 1e-8)


@pytest.mark.parametrize("target", ["untied", "rounded", "mostly_zero"])
def test_long_columns_against_a_numeric_target(target):
    rng, row_count = np.random.default_rng(2), 20_000
    signal = rng.normal(size=row_count)
    y = {"untied": signal, "rounded": signal.round(2), "mostly_zero": np.maximum(signal, 1.3)}[
        target
    ]
    X = {
        "normal": rng.normal(signal),
        "half_zero": np.maximum(rng.normal(signal), 0),
        "mostly_zero": np.maximum(rng.normal(signal), 2),
        "tenths": rng.normal(signal).round(1),
        "count": rng.poisson(np.exp(signal / 2)),
        "gaps": 3 * rng.binomial(2, 0.3 + 0.2 * (signal > 0)) - 2,
        "wide": rng.normal(signal * 300, 200).astype(int),
    }
    X |= {
        f"{name}_gappy": np.where(rng.random(row_count) < 0.3, np.nan, x) for name, x in X.items()
    }
    result = metalp.screen(X, y)
    for name, x in X.items():
        expected = reference.compute_lp(x, y, y_score_count=4)
        assert reference.get_estimates(result[name]) == pytest.approx(expected, abs=1e-9), name


def test_sorting_orders_values_that_differ_in_their_last_bits():
    rng = np.random.default_rng(3)
    centers = np.array([-np.inf, -1e300, -1.0, -0.0, 0.0, 5e-324, 0.3, 1e300, np.inf])
    values = rng.choice(centers, 5000) * (1 + rng.integers(20_000, size=5000) * 2.0**-52)
    ordered, indices = sort_with_indices(values)
    assert np.array_equal(ordered, np.sort(values))
    assert np.array_equal(values[indices], ordered)
    assert np.array_equal(np.sort(indices), np.arange(5000))


@pytest.mark.parametrize("odd_value", [None, 0.1 + 0.2, 1e12, -1e12, np.inf, -np.inf])
def test_prices_are_ranked_exactly_even_if_one_is_no_price(odd_value):
    rng = np.random.default_rng(5)
    y = rng.random(20_000) < 0.3
    x = np.where(rng.random(20_000) < 0.2, np.nan, rng.normal(y, 5).round(2))
    if odd_value is not None:
        x[12_345] = odd_value
    assert (encode_fixed_point(x) is None) == (odd_value is not None)
    actual = reference.get_estimates(metalp.screen({"x": x}, y)["x"])
    assert actual == pytest.approx(reference.compute_lp(x, y), abs=1e-11)


@pytest.mark.parametrize("width", [2, 17, 255, 3000])
@pytest.mark.parametrize("row_count", [0, 10, 300_001])
def test_counting_codes(row_count, width):
    codes = np.random.default_rng(4).integers(width + 1, size=row_count)
    expected = np.bincount(codes, minlength=width + 1)[:width]
    assert np.array_equal(count_codes(codes.astype(np.min_scalar_type(width)), width), expected)


@pytest.mark.parametrize(
    ("low", "high", "divisor"),
    [(0, 256, 1), (1, 256, 1), (0, 257, 1), (-1, 9, 1), (0, 900, 1), (-3000, 3000, 100)],
)
@pytest.mark.parametrize("is_numeric", [False, True])
def test_narrowed_and_counted_columns_match_the_reference(low, high, divisor, is_numeric):
    rng = np.random.default_rng(high)
    codes = rng.integers(low, high, 40_000)
    x = codes if divisor == 1 else codes / divisor
    y = rng.normal(codes / high) if is_numeric else rng.random(len(x)) < 0.1 + 0.05 * codes / high
    expected = reference.compute_lp(x, y, y_score_count=4 if is_numeric else 1)
    actual = reference.get_estimates(metalp.screen({"x": x}, y)["x"])
    assert actual == pytest.approx(expected, abs=1e-9)
