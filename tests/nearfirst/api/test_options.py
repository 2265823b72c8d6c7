"""The declared keywords, malformed option values, and the order of classes in a tied vote."""

import contextlib
from typing import get_args

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

import nearfirst
from nearfirst import NetworkRegressor, UsageError
from nearfirst.api.options import (
    Access,
    EngineName,
    ExperimentOptions,
    Metric,
    QueryOptions,
    Weighting,
)
from nearfirst.engines import ENGINE_NAMES
from protocol.links.link import LINK_FIELDS
from protocol.options import strip_optional
from protocol.settings import QUERY_FIELDS

X = np.random.default_rng(0).random((6, 2))
Y = X.sum(axis=1)
# No option accepts any of these.
MALFORMED_VALUES = [object(), 1j, (1, 2, 3), [None], {3: 1}, np.ones((3, 3)), 10**400, float("nan")]
# Some options accept each of these.
BORDERLINE_VALUES = [None, True, 0, -1, 2.5, "", "no", b"x", (), {1, 2}]


def test_typed_dictionaries_have_the_option_fields():
    assert set(QueryOptions.__annotations__) == {field.keyword for field in QUERY_FIELDS.values()}
    for field in (*QUERY_FIELDS.values(), *LINK_FIELDS.values()):
        annotation = ExperimentOptions.__annotations__[field.keyword]
        assert (type(None) in get_args(annotation)) == field.is_optional, field.name
        if field.value_type in (bool, int, float):
            assert strip_optional(annotation) is field.value_type, field.name


def test_literal_types_have_the_choices():
    scheme = strip_optional(QueryOptions.__annotations__["scheme"])
    literals = {"access": Access, "metric": Metric, "weighting": Weighting, "scheme": scheme}
    for name, literal in literals.items():
        assert set(get_args(literal)) == set(QUERY_FIELDS[name].option.choices)
    assert set(get_args(EngineName)) == set(ENGINE_NAMES)


@pytest.mark.parametrize("name", ExperimentOptions.__annotations__)
def test_experiment_option_raises_usage_error(name):
    defaults = {"queries": 1, "k": 1, "bits": 2}
    for value in MALFORMED_VALUES:
        with pytest.raises(UsageError):
            nearfirst.simulate(X, Y, **defaults | {name: value})
    for value in BORDERLINE_VALUES:
        with contextlib.suppress(UsageError):
            nearfirst.simulate(X, Y, **defaults | {name: value})


@pytest.mark.parametrize("name", NetworkRegressor().get_params())
def test_estimator_parameter_raises_usage_error(name):
    model = NetworkRegressor(1, engine="simulator", bits=2)
    for value in MALFORMED_VALUES[:-2]:  # a huge n_neighbors is an error only in predict
        with pytest.raises(UsageError):
            model.set_params(**{name: value}).fit(X, Y)


@pytest.mark.parametrize("name", ["center", "key", "wait"])
def test_connect_argument_raises_usage_error(name):
    for value in MALFORMED_VALUES:
        with pytest.raises(UsageError, match=f"{name} must be"):
            nearfirst.connect(**{"center": "127.0.0.1:not-a-port", name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"range": (1, 2, 3), "bits": 2}, r"range must be a number or \(low, high\), got \[1, 2"),
        ({"weights": 5}, "weights must be a list of numbers, got 5"),
        ({"standardize": "no"}, "standardize must be True or False, got 'no'"),
    ],
)
def test_error_names_the_option_and_its_value(options, message):
    with pytest.raises(UsageError, match=message):
        nearfirst.simulate(X, Y, **options)


@pytest.mark.parametrize("labels", [[10, 2], [-1, -2], [-1, -10], ["b", "a"]])
def test_tied_vote_equals_scikit_learn(labels):
    x = [[-1.0], [1.0]]
    (expected,) = KNeighborsClassifier(2).fit(x, labels).predict([[0.0]])
    result = nearfirst.simulate(x, labels, classify=True, queries=[[0.0]], k=2)
    assert result.queries[0]["estimate"] == str(expected)
