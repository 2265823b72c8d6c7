"""The center answers without waiting on the basis of these bounds, so they must always hold."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusion_center.estimation.distance_bounds import DistanceBoundsIndex, VectorizedMetric
from protocol.metrics import METRICS


def generate_points(rng, shape, dimension, count):
    x = rng.standard_normal((count, dimension))
    if shape == "offset":
        return 3e5 + x
    if shape == "uneven":
        return x * np.logspace(-4, 4, dimension)
    if shape == "grid":
        return np.round(x) * np.logspace(0, 3, dimension)
    if shape == "line":
        return x[:, :1] * np.ones(dimension) + 1e-7 * x
    if shape == "outliers":
        return x * 10.0 ** rng.integers(-6, 7, (count, 1))
    return x * 1e-6


def assert_bounds_hold(metric, sensors, queries):
    """Return the widths of the last bounds, relative to the distances."""
    bounds_index = DistanceBoundsIndex(
        VectorizedMetric(metric), len(metric.transform_point(queries[0]))
    )
    for query in queries:
        coordinates = np.array(metric.transform_point(query))
        distances = np.array([metric.compute_distance(sensor, query) for sensor in sensors])
        bounds = bounds_index.compute_bounds(coordinates)
        assert np.all(bounds.lower <= distances[bounds.sensor_indices])
        assert np.all(distances[bounds.sensor_indices] <= bounds.upper)
        for sensor_index, distance in enumerate(distances):
            bounds_index.update_bounds(sensor_index, coordinates, distance)
    return (bounds.upper - bounds.lower) / np.maximum(distances[bounds.sensor_indices], 1e-300)


@settings(max_examples=150)
@given(
    st.integers(0, 2**32),
    st.sampled_from(["offset", "uneven", "grid", "line", "outliers", "tiny"]),
    st.sampled_from([1, 2, 3, 5, 11, 20]),
    st.sampled_from(["euclidean", "manhattan"]),
)
def test_bounds_hold_on_ill_conditioned_data(seed, shape, dimension, metric):
    rng = np.random.default_rng(seed)
    sensors = generate_points(rng, shape, dimension, 6).tolist()
    assert_bounds_hold(
        METRICS[metric](),
        sensors,
        [*generate_points(rng, shape, dimension, 25).tolist(), *sensors[:2]],
    )


@given(st.integers(0, 2**32), st.sampled_from([1e-5, 1e-2, 1, 89]))
def test_bounds_hold_on_the_sphere(seed, degrees):
    positions = np.random.default_rng(seed).uniform(-1, 1, (30, 2)) * [degrees, 2 * degrees] + [
        0,
        180,
    ]
    assert_bounds_hold(METRICS["great-circle"](), positions[:6].tolist(), positions[5:].tolist())


@pytest.mark.parametrize("dimension", [1, 2, 11])
def test_dimension_plus_one_distances_locate_a_sensor(dimension):
    x = np.random.default_rng(0).random((dimension + 12, dimension)).tolist()
    assert assert_bounds_hold(METRICS["euclidean"](), x[:10], x[10:]).max() < 1e-5


def test_removing_a_sensor_preserves_other_bounds():
    bounds_index = DistanceBoundsIndex(VectorizedMetric(METRICS["euclidean"]()), 1)
    for query in (0.0, 10.0):
        for sensor_index in range(4):
            bounds_index.update_bounds(
                sensor_index, np.array([query]), abs(query - sensor_index - 1)
            )
    bounds_index.remove_sensor(1)
    bounds = bounds_index.compute_bounds(np.array([0.0]))
    estimates = dict(zip(bounds.sensor_indices.tolist(), bounds.estimate, strict=True))
    assert estimates == pytest.approx({0: 1, 2: 3, 3: 4})
