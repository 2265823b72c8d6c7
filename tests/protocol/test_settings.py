import math

import pytest

from protocol.errors import UsageError
from protocol.metrics import Euclidean, GreatCircle, Manhattan
from protocol.settings import Settings


def test_schemes_match_the_paper():
    single, quantized = Settings.from_options("single"), Settings.from_options("quantized")
    assert (single.access, single.k, single.bits) == ("paper", 1, None)
    assert (quantized.access, quantized.k, quantized.bits) == ("paper", None, 1)
    assert (quantized.quantizer_name, quantized.law_name) == ("paper", "linear")
    assert Settings.from_options("quantized", bits=4, range=2.0).range == (-2, 2)
    assert Settings.from_options(bits=1).quantizer_name == "dither"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scheme": "single", "k": 3}, "fixes k"),
        ({"scheme": "single", "bits": 2}, "fixes bits"),
        ({"scheme": "quantized", "access": "poll"}, "fixes access"),
        ({"access": "all"}, "one of exact, paper"),
        ({"k": 0}, "k must be"),
        ({"bits": 33}, "bits must be"),
        ({"range": 1.0}, "needs --bits"),
        ({"bits": 1, "range": (3, 2)}, "low to high"),
        ({"bits": 1, "range": (0, float("nan"))}, "each end"),
        ({"access": "paper", "weighting": "distance"}, "never sends"),
        ({"access": "poll", "time_constant": 1.0}, "no delays"),
        ({"radius": 1.0}, "only to --access kernel"),
        ({"metric": "great-circle", "weights": (1, 2)}, "cannot be standardised"),
        ({"seed": -1}, "seed must be"),
        ({"in_flight": 1001}, "in-flight must be"),
    ],
)
def test_invalid_settings_raise_with_the_reason(options, reason):
    with pytest.raises(UsageError, match=reason):
        Settings.from_options(**options)


@pytest.mark.parametrize(
    ("name", "minimum", "maximum"),
    [
        ("k", 1, 100_000),
        ("bits", 1, 32),
        ("in_flight", 1, 1_000),
        ("seed", 0, 2**63 - 1),
        ("patience", 0.01, 100.0),
        ("time_constant", 1e-100, 1e100),
        ("radius", 0.0, 1e100),
        ("deadline_s", 0.001, 3_600.0),
    ],
)
def test_limits_are_inclusive_and_enforced(name, minimum, maximum):
    access = "kernel" if name == "radius" else "exact"
    for limit, direction in ((minimum, -1), (maximum, 1)):
        assert getattr(Settings(access, **{name: limit}), name) == limit
        is_integer = isinstance(limit, int)
        outside = limit + direction if is_integer else math.nextafter(limit, direction * math.inf)
        with pytest.raises(UsageError, match="must be"):
            Settings(access, **{name: outside})


def test_wire_form_has_every_field():
    settings = Settings(bits=2, range=(0, 1), weights=[1, 2])
    assert settings.to_wire()["broadcast"] is False
    assert Settings(**settings.to_wire()) == settings


def test_metrics_compute_known_distances():
    assert Euclidean().compute_distance((0, 0), (3, 4)) == 5
    assert Euclidean((2, 0)).compute_distance((0, 0), (3, 4)) == 6
    assert Manhattan((1, 2)).compute_distance((0, 0), (3, -4)) == 11
    # A degree of the equator, across the date line; then pole to pole.
    assert GreatCircle().compute_distance((0, 179.5), (0, -179.5)) == pytest.approx(
        111.195, abs=1e-3
    )
    assert GreatCircle().compute_distance((90, 0), (-90, 0)) == pytest.approx(20_015.1, abs=0.1)
