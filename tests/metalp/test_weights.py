import numpy as np
import pandas as pd
import pytest

from benchmarks.metalp_weights import compute_recovered_fraction, measure_errors
from nearfirst.experiment.feature_weights import compute_feature_weights
from protocol.errors import UsageError


@pytest.mark.parametrize("name", ["wine_quality_red", "airfoil_self_noise"])
def test_weights_recover_what_noise_columns_cost(shared_data, name):
    table = pd.read_csv(shared_data / "neighbors" / f"{name}.csv").to_numpy()
    clean, noisy, weighted = measure_errors(table[:, :-1], table[:, -1], splits=5)
    assert noisy > 1.1 * clean
    assert compute_recovered_fraction(clean, noisy, weighted) >= 0.95


def test_classes_and_columns_that_do_not_matter():
    rng = np.random.default_rng(1)
    y = rng.choice(["ash", "elm", "oak"], 600).astype(object)
    x = np.column_stack([rng.normal(y == "elm"), np.ones(600), rng.normal(3 * (y == "oak"))])
    weak, constant, strong = compute_feature_weights(x, y, ["y", "b", "c"])
    assert 0 == constant < weak < strong == 1


def test_no_selected_feature_is_an_error():
    rng = np.random.default_rng(2)
    with pytest.raises(UsageError, match="no feature"):
        compute_feature_weights(rng.normal(size=(200, 3)), rng.normal(size=200), "abc")
