"""Cases on real data, with scikit-learn's answers, for the tests of every interface."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import StandardScaler

K = 5
PENGUIN_FEATURES = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
CASES = {
    "classes": ("penguins", PENGUIN_FEATURES, "species", {"standardize": True}),
    "weighted-classes": ("penguins", PENGUIN_FEATURES, "species", {"weighting": "distance"}),
    "great-circle": (
        "usgs_earthquakes",
        ["latitude", "longitude"],
        "mag",
        {"metric": "great-circle", "weighting": "distance"},
    ),
    "manhattan": ("meuse_zinc", ["x", "y"], "zinc", {"metric": "manhattan"}),
}


@dataclass
class ReferenceCase:
    training: pd.DataFrame
    queries: pd.DataFrame
    features: list[str]
    target: str
    options: dict
    estimates: np.ndarray
    shares: list[dict] | None
    neighbors: np.ndarray
    distances: np.ndarray

    def assert_matches(self, estimates, shares, neighbors):
        assert [list(row) for row in neighbors] == self.neighbors.tolist()
        if self.shares is None:
            np.testing.assert_allclose(np.array(estimates, float), self.estimates, rtol=1e-9)
            return
        assert list(estimates) == self.estimates.tolist()
        for actual, expected in zip(shares, self.shares, strict=True):
            np.testing.assert_allclose(
                [actual.get(c, 0) for c in expected], list(expected.values())
            )


def load_reference_case(name, data_directory, sensors=40, queries=12):
    file, features, target, options = CASES[name]
    table = pd.read_csv(data_directory / "neighbors" / f"{file}.csv")[[*features, target]].dropna()
    if name == "great-circle":
        table = table[table.longitude.abs() > 177]
    table = table.drop_duplicates(features).sample(frac=1, random_state=0)
    training, held_out = table[:sensors].reset_index(drop=True), table[sensors:]

    x, points = training[features].to_numpy(), held_out[features].to_numpy()
    metric, unit = options.get("metric", "euclidean"), 1
    if options.get("standardize"):
        scaler = StandardScaler().fit(x)
        x, points = scaler.transform(x), scaler.transform(points)
    if metric == "great-circle":
        x, points, metric, unit = np.radians(x), np.radians(points), "haversine", 6371.0088
    estimator_class = KNeighborsClassifier if target == "species" else KNeighborsRegressor
    weights = options.get("weighting", "uniform")
    model = estimator_class(K, weights=weights, metric=metric, algorithm="ball_tree").fit(
        x, training[target]
    )
    distances, neighbors = model.kneighbors(points, K + 1)
    is_chosen = (np.diff(distances) > 1e-9).all(axis=1)
    if name == "great-circle":  # only queries with a neighbor across the date line
        sides = np.sign(training.longitude.to_numpy()[neighbors[:, :K]])
        is_chosen &= (sides != np.sign(points[:, 1:])).any(axis=1)
    chosen = np.flatnonzero(is_chosen)[:queries]
    assert len(chosen) == queries
    shares = None
    if estimator_class is KNeighborsClassifier:
        votes = model.predict_proba(points[chosen])
        shares = [dict(zip(model.classes_, row, strict=True)) for row in votes]
    return ReferenceCase(
        training,
        held_out.iloc[chosen].reset_index(drop=True),
        features,
        target,
        options,
        model.predict(points[chosen]),
        shares,
        neighbors[chosen, :K],
        unit * distances[chosen, :K],
    )
