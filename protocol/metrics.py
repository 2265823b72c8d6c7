"""Distances between a query and an example, always in float64."""

import math
from collections.abc import Callable, Sequence
from operator import mul, sub

EARTH_RADIUS_KM = 6371.0088

Point = Sequence[float]


class Metric:
    """A distance in two steps: `transform_point` on both points, then `measure_transformed`.

    The center caches transformed points. By default the transform applies the feature weights.
    """

    def __init__(self, weights: Point | None = None) -> None:
        self.weights = weights
        self.compute_distance: Callable[[Point, Point], float] = self._compute_transformed_distance

    def _compute_transformed_distance(self, a: Point, b: Point) -> float:
        return self.measure_transformed(self.transform_point(a), self.transform_point(b))

    def transform_point(self, point: Point) -> Point:
        if self.weights is None:
            return point
        if len(point) != len(self.weights):
            raise ValueError(f"{len(self.weights)} weights for {len(point)} features")
        return tuple(map(mul, point, self.weights))

    def measure_transformed(self, a: Point, b: Point) -> float:
        raise NotImplementedError


class Euclidean(Metric):
    def __init__(self, weights: Point | None = None) -> None:
        super().__init__(weights)
        if weights is None:
            self.compute_distance = math.dist  # every sensor calls this for every query

    def measure_transformed(self, a: Point, b: Point) -> float:
        return math.dist(a, b)


class Manhattan(Metric):
    def measure_transformed(self, a: Point, b: Point) -> float:
        if len(a) != len(b):
            raise ValueError(f"points must have equal dimensions, got {len(a)} and {len(b)}")
        return math.fsum(map(abs, map(sub, a, b)))


class GreatCircle(Metric):
    """Kilometres between (latitude, longitude) pairs in degrees, mapped to the unit sphere."""

    def transform_point(self, point: Point) -> Point:
        if len(point) != 2 or abs(point[0]) > 90:
            raise ValueError(
                "great-circle distance needs two features, a latitude within ±90° and then a "
                f"longitude, got {tuple(point)}"
            )
        latitude, longitude = map(math.radians, point)
        parallel_radius = math.cos(latitude)
        return (
            parallel_radius * math.cos(longitude),
            parallel_radius * math.sin(longitude),
            math.sin(latitude),
        )

    def measure_transformed(self, a: Point, b: Point) -> float:
        return 2 * EARTH_RADIUS_KM * math.asin(min(1.0, math.dist(a, b) / 2))


METRICS: dict[str, type[Metric]] = {
    "euclidean": Euclidean,
    "manhattan": Manhattan,
    "great-circle": GreatCircle,
}
