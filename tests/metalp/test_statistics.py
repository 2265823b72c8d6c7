"""Estimates and variances against the definitions, on every route through the package."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

import metalp
from metalp.data.conversion import to_table
from metalp.data.sources import ArrowSource
from tests.metalp import reference_implementation as reference


def make_columns(rng, y):
    rows, lift = len(y), (y > np.median(y)) + 0.0
    return {
        "real": rng.normal(lift),
        "rounded": rng.normal(lift).round(2),
        "whole": rng.poisson(3 + lift) - 2,
        "spiked": np.where(rng.random(rows) < 0.7, 0, rng.exponential(1 + lift)),
        "gappy": np.where(rng.random(rows) < 0.3, np.nan, rng.normal(lift)),
        "gappy_whole": np.where(rng.random(rows) < 0.3, np.nan, rng.poisson(3 + lift)),
        "infinite": np.where(rng.random(rows) < 0.1, np.inf, rng.normal(lift)),
        "codes": rng.binomial(5, 0.4 + 0.2 * lift),
        "wide_whole": rng.normal(300 * lift, 400).round().astype(int),
        "gappy_flag": np.where(rng.random(rows) < 0.3, np.nan, rng.random(rows) < 0.3 + lift / 4),
    }


def make_target(kind, rng, rows):
    if kind == "number":
        return rng.normal(size=rows)
    return rng.integers({"binary": 2, "rating": 6, "classes": 4}[kind], size=rows)


def compute_expected_lp(name, x, y, kind, weights=None):
    return reference.compute_lp(
        x,
        y,
        weights,
        x_unordered=name == "codes",
        y_unordered=kind == "classes",
        y_score_count=5 if kind == "rating" else 4,
    )


def screen(X, y, kind, **options):
    return metalp.screen(X, y, categorical=["codes", *["y"] * (kind == "classes")], **options)


KINDS = ["binary", "rating", "number", "classes"]


@pytest.mark.parametrize("rows", [400, 6000])
@pytest.mark.parametrize("kind", KINDS)
def test_whole_table(kind, rows):
    rng = np.random.default_rng(rows)
    y = make_target(kind, rng, rows)
    X = make_columns(rng, y)
    result = screen(X, y, kind)
    for name, x in X.items():
        assert reference.get_estimates(result[name]) == pytest.approx(
            compute_expected_lp(name, x, y, kind), abs=1e-10
        )


@pytest.mark.parametrize("kind", KINDS)
def test_large_and_small_groups_keep_their_own_scores(kind):
    rng = np.random.default_rng(2)
    groups = rng.permutation(np.repeat(range(5), [5000, 900, 400, 399, 1]))
    y = make_target(kind, rng, len(groups))
    X = make_columns(rng, y)
    result = screen(X, y, kind, groups=groups)
    for name, x in X.items():
        lp = result[name].evidence.groups.lp
        found = (lp if kind == "classes" else lp.mT).reshape(5, -1)
        assert np.isnan(found[4]).all()
        for group in range(4):
            inside = groups == group
            assert found[group][~np.isnan(found[group])] == pytest.approx(
                compute_expected_lp(name, x[inside], y[inside], kind), abs=1e-10
            )


@pytest.mark.parametrize("kind", KINDS)
def test_standard_errors_match_the_numerical_influence_function(kind):
    rng, rows = np.random.default_rng(3), 150
    y = make_target(kind, rng, rows)
    X = {name: x for name, x in make_columns(rng, y).items() if name in ("real", "whole", "codes")}
    X["codes"] = X["codes"].clip(1, 3)
    clusters = np.arange(rows) // 2
    plain, clustered = screen(X, y, kind), screen(X, y, kind, clusters=clusters)
    for name, x in X.items():
        nudged = np.array(
            [compute_expected_lp(name, x, y, kind, 1 + 1e-6 * row) for row in np.eye(rows)]
        )
        influence = (nudged - compute_expected_lp(name, x, y, kind)) / 1e-6
        se = np.sqrt(np.sum(influence**2, axis=0))
        assert [s.se for s in plain[name].lp] == pytest.approx(se, rel=1e-4)
        totals = influence.reshape(75, 2, -1).sum(axis=1)
        se = np.sqrt(np.sum(totals**2, axis=0) * 75 / 74)
        assert [s.se for s in clustered[name].lp] == pytest.approx(se, rel=1e-4)


def test_coarse_bins_preserve_standard_errors(monkeypatch):
    rng = np.random.default_rng(4)
    y = make_target("number", rng, 5000)
    X = make_columns(rng, y)
    coarse = screen(X, y, "number")
    monkeypatch.setattr("metalp.statistics.lp_statistics.VARIANCE_BINS", 10**6)
    for variable in screen(X, y, "number").variables:
        se = [score.se for score in variable.lp]
        binned_se = [score.se for score in coarse[variable.name].lp]
        assert binned_se[:4] == pytest.approx(se[:4], rel=0.003)
        assert binned_se == pytest.approx(se, rel=0.005)  # the target's higher scores too


def test_categories_give_pearsons_chi_square():
    rng = np.random.default_rng(5)
    x, y = rng.integers(20, size=5000), rng.choice(["ash", "elm", "oak"], 5000)
    pearson = stats.chi2_contingency(stats.contingency.crosstab(x, y).count).statistic
    for codes in (x, rng.permutation(20)[x]):
        variable = metalp.screen({"x": codes}, y, categorical="x")["x"]
        assert 5000 * np.sum(np.square(reference.get_estimates(variable))) == pytest.approx(pearson)


def test_the_order_of_rows_changes_nothing():
    table = reference.make_mixed_table(3000, seed=6)
    order = np.argsort(table["price"])
    reordered = {name: column[order] for name, column in table.items()}
    reference.assert_close(
        metalp.screen(reordered, "y").to_dict(), metalp.screen(table, "y").to_dict()
    )


def test_scores_stay_exact_when_nearly_every_row_is_zero():
    rows, ones = 2_000_000, [0, 1, 2, *range(-40, 0, 3)]
    x, y = np.zeros(rows), np.zeros(rows)
    x[-40:], y[ones] = np.arange(1, 41), 1

    # Gram–Schmidt in exact arithmetic.
    counts = np.array([rows - 40, *[1] * 40], object)
    hits = np.array([3, *map(int, y[-40:])], object)
    ranks, basis, exact = 2 * counts.cumsum() - counts, [], []
    for power in range(5):
        score = ranks**power * Fraction(1)
        for earlier in basis:
            score = score - earlier * ((counts * score) @ earlier / ((counts * earlier) @ earlier))
        basis.append(score)
        spread = float((counts * score) @ score) * len(ones) * (1 - len(ones) / rows)
        exact.append(float(hits @ score) / spread**0.5)

    variable = metalp.screen({"x": x}, y)["x"]
    assert reference.get_estimates(variable) == pytest.approx(exact[1:], abs=1e-9)
    assert all(0 < score.se < 0.5 for score in variable.lp)


@pytest.mark.parametrize("kind", ["binary", "number"])
def test_binned_ranks_stay_within_a_twentieth_of_a_standard_error(kind):
    rng, rows = np.random.default_rng(7), 400_000
    y = make_target(kind, rng, rows)
    X = {
        "real": rng.normal(3 * y),
        "clumped": np.where(rng.random(rows) < 0.9, 1e3 + 1e-9 * rng.normal(y), rng.normal(y)),
        "spiked": np.where(rng.random(rows) < 0.9997, 0, rng.normal(5 + y)),
    }
    settings = metalp.Settings("y", exact_rows=1000)
    source = ArrowSource(to_table({**X, "y": y}))
    binned = metalp.screen_source(source, [*X, "y"], settings, columnar=True)
    exact = metalp.screen(X, y)
    assert reference.get_estimates(binned["real"]) != reference.get_estimates(exact["real"])
    for name in X:
        for ours, theirs in zip(binned[name].lp, exact[name].lp, strict=True):
            assert abs(ours.estimate - theirs.estimate) < 0.05 * theirs.se


def test_columns_paged_out_to_disk_give_the_same_answer(monkeypatch):
    table = reference.make_mixed_table(6000, seed=8)
    table["y"] = np.where(table["nights"] == 5, np.nan, table["y"])
    in_memory = metalp.screen(table, "y", clusters="site").to_dict()
    monkeypatch.setattr("metalp.arrays.MAX_IN_MEMORY_BYTES", 10_000)
    monkeypatch.setattr("metalp.arrays.iterate_slices.__defaults__", (700,))
    reference.assert_close(metalp.screen(table, "y", clusters="site").to_dict(), in_memory)


def test_score_functions():
    x = np.random.default_rng(9).poisson(2, 500)
    np.testing.assert_allclose(metalp.lp_scores(x), reference.compute_scores(x), atol=1e-10)
    assert metalp.lp_scores(x > 1).shape == (500, 1)
    contrasts = metalp.lp_scores(["b", "a", None, "c", "a"], unordered=True)
    assert np.isnan(contrasts[2]).all()
    present = np.delete(contrasts, 2, axis=0)
    np.testing.assert_allclose(present.T @ present / 4, np.eye(2), atol=1e-12)


def test_random_partitions_keep_clusters_whole():
    rng = np.random.default_rng(10)
    clusters = np.repeat(range(40), 7)
    X, y = {"x": rng.normal(size=280)}, rng.integers(2, size=280)
    whole = metalp.screen(X, y, paper=True, partitions=6, clusters=clusters)["x"].evidence.random
    assert sorted(whole.n) == [42, 42, 49, 49, 49, 49]
    by_row = metalp.screen(X, y, paper=True, partitions=6)["x"].evidence.random
    assert sorted(by_row.n) == [46, 46, 47, 47, 47, 47]
    reseeded = metalp.screen(X, y, paper=True, partitions=6, seed=1)["x"].evidence.random
    assert not np.allclose(reseeded.lp, by_row.lp)


def test_categories_nested_in_groups_do_not_inflate_the_effect():
    rng = np.random.default_rng(5)
    country, town = np.arange(12_000) % 10, rng.integers(3, size=12_000)
    y = rng.random(12_000) < 0.3 + 0.1 * town
    X = {"shared": town, "local": 3 * country + town}
    result = metalp.screen(X, y, country, categorical=list(X), method="fixed")
    tables = (
        stats.contingency.crosstab(town[country == c], y[country == c]).count for c in range(10)
    )
    beyond_chance = sum(stats.chi2_contingency(table)[0] - 2 for table in tables)
    assert result["local"].n == result["shared"].n == 12_000
    assert result["local"].effect == pytest.approx(beyond_chance / 12_000, rel=0.01)
    assert result["local"].effect == pytest.approx(result["shared"].effect, rel=0.1)
    assert result["shared"].differs.startswith("categories: more often 2 and less often 0")
    assert result["local"].differs == "categories: their mix differs"
