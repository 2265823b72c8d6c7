"""Every phrase in `differs` against means, medians, standard deviations and quartiles."""

import re

import numpy as np
import pytest
from scipy import stats
from sklearn import datasets

import metalp


def describe_columns(columns, y, groups=None):
    result = metalp.screen(np.transpose(columns), y, groups)
    return [variable.differs for variable in result.variables]


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("group_count", [None, 8])
def test_a_shifted_narrow_class_is_narrower(share, group_count):
    rng = np.random.default_rng(1)
    y, groups = rng.random(4000) < share, np.arange(4000) % (group_count or 1)
    columns = rng.normal(2 * y + 5 * groups, np.where(y, 0.3, 1), (5, 4000))
    phrases = describe_columns(columns, y, groups if group_count else None)
    assert set(phrases) == {"location: higher where y is 1; spread: narrower"}


@pytest.mark.parametrize("shift", [1, 4])
@pytest.mark.parametrize("share", [0.02, 0.2, 0.5])
@pytest.mark.parametrize(
    "distribution", [stats.norm, stats.expon, stats.t(3)], ids=["normal", "exponential", "t3"]
)
def test_a_pure_shift_is_described_by_location_alone(distribution, share, shift):
    rng = np.random.default_rng(2)
    y = rng.random(5000) < share
    phrases = describe_columns(distribution.rvs(size=(40, 5000), random_state=rng) + shift * y, y)
    assert phrases.count("location: higher where y is 1") >= 38


def test_equal_location_and_spread_leave_shape():
    rng = np.random.default_rng(3)
    y = rng.random(20_000) < 0.5
    # Mirror images have equal spread, and this offset gives them equal mean ranks.
    offset = stats.gamma(2).median() / 2
    x = np.where(y, 1, -1) * (rng.exponential(size=20_000) - offset)
    assert describe_columns([x], y) == ["shape differs"]


@pytest.mark.parametrize("options", [{}, {"categorical": "y"}, {"paper": True}], ids=str)
@pytest.mark.parametrize("name", ["wine", "digits", "iris", "breast_cancer"])
def test_phrases_are_true_of_scikit_learn_tables(name, options):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    result = metalp.screen(X, y, **options)
    checked = []
    for variable in result.variables:
        x, region = X[:, int(variable.name[1:])], None
        for word, named in re.findall(r": (\w+)(?: where y is (\w+))?", variable.differs):
            region = named or region
            sign = 1 if word in ("higher", "wider") else -1
            checked.append(word)
            if region == "high":
                assert word in ("higher", "lower")
                assert sign * stats.spearmanr(x, y).statistic > 0
                continue
            inside = y == int(region)
            measures = [np.std, stats.iqr] if word in ("wider", "narrower") else [np.mean]
            for measure in measures:
                assert sign * (measure(x[inside]) - measure(x[~inside])) > 0, variable.differs
            if word in ("higher", "lower"):
                assert sign * (np.median(x[inside]) - np.median(x[~inside])) >= 0
    print({word: checked.count(word) for word in sorted(set(checked))})
    assert len(checked) >= 0.7 * len(result.selected) > 0
