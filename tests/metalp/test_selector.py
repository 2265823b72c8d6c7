"""`MetaLPSelector` follows scikit-learn's conventions."""

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import metalp
from metalp import MetaLPSelector
from nearfirst import NetworkRegressor
from tests.metalp import reference_implementation as reference

pytestmark = pytest.mark.filterwarnings("ignore:No features were selected")


@pytest.fixture
def frame():
    return pd.DataFrame(reference.make_mixed_table(3000, seed=1))


def test_check_estimator():
    results = estimator_checks.check_estimator(MetaLPSelector(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
    ],
)
def test_column_name_checks(check):
    check("MetaLPSelector", MetaLPSelector(k=2))


def test_a_mixed_frame_keeps_its_names_and_types(frame):
    X = frame.drop(columns=["y", "gappy"]).assign(constant=1.0)
    selector = MetaLPSelector().set_output(transform="pandas").fit(X, frame.y)
    pd.testing.assert_frame_equal(selector.transform(X), X.drop(columns=["site", "constant"]))
    expected = metalp.screen(X, frame.y)
    assert selector.pvalues_[:-1].tolist() == [expected[name].p for name in X.columns[:-1]]
    assert np.isnan(selector.scores_[-1])


def test_k_groups_and_categorical(frame):
    X = frame[["price", "wide", "nights"]].to_numpy()
    selector = MetaLPSelector(k=1, categorical=[2]).fit(X, frame.y, groups=frame.site)
    expected = metalp.screen(X, frame.y, frame.site, categorical=["x2"])
    assert selector.screening_.to_dict() == expected.to_dict()
    assert selector.get_feature_names_out().tolist() == [expected.variables[0].name]


@pytest.mark.parametrize("parameters", [{"k": 0}, {"k": 1.5}, {"categorical": [3]}, {"alpha": 2}])
def test_an_invalid_parameter_is_named(parameters):
    with pytest.raises(ValueError, match=f"^{next(iter(parameters))} must"):
        MetaLPSelector(**parameters).fit(np.eye(3), [0, 1, 1])


def test_a_pipeline_ahead_of_network_regressor():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(-1, 1, (210, 5)), columns=list("abcde"))
    y = X.b + 2 * X.d**2
    with NetworkRegressor(engine="simulator") as regressor:
        pipeline = make_pipeline(MetaLPSelector(), regressor).fit(X[:200], y[:200])
        predictions = pipeline.predict(X[200:])
    assert pipeline[0].get_feature_names_out().tolist() == ["b", "d"]
    baseline = KNeighborsRegressor().fit(X[["b", "d"]][:200], y[:200])
    assert predictions == pytest.approx(baseline.predict(X[["b", "d"]][200:]))
