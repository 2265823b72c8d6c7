import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from protocol.default_parameters import compute_default_half_range, compute_default_k
from protocol.keyed_random import RandomStream, draw
from protocol.quantizers import DitherQuantizer, PaperQuantizer

# Averaging over this grid integrates over the noise.
NOISE = (np.arange(20_000) + 0.5) / 20_000
bits = st.integers(1, 12)
half_ranges = st.floats(1e-6, 1e6)


def compute_outcomes(quantizer, label):
    return quantizer.decode(quantizer.encode(label, NOISE), NOISE)


@given(bits, half_ranges, st.floats(-1, 1))
def test_the_paper_rounds_to_a_neighboring_threshold_without_bias(bits, v, fraction):
    delta, label = 2 * v / (2**bits - 1), fraction * v
    values = compute_outcomes(PaperQuantizer(bits, -v, v), label)
    assert values.mean() == pytest.approx(label, abs=1e-4 * delta)
    assert values.var() <= delta**2 / 4 * (1 + 1e-9)
    assert np.abs(values - label).max() <= delta * (1 + 1e-9)
    assert np.allclose((values + v) / delta, np.round((values + v) / delta))


@given(bits, half_ranges, st.floats(1.001, 1e9), st.sampled_from([-1, 1]))
def test_outside_its_range_the_paper_sends_either_end_with_equal_probability(bits, v, factor, sign):
    values = compute_outcomes(PaperQuantizer(bits, -v, v), sign * factor * v)
    assert np.allclose(np.abs(values), v)
    assert (values > 0).mean() == 0.5


@given(bits, half_ranges, st.floats(-3, 3))
def test_dither_has_uniform_error_about_the_clipped_label(bits, v, fraction):
    delta = 2 * v / (2**bits - 1)
    values = compute_outcomes(DitherQuantizer(bits, -v, v), fraction * v)
    assert values.mean() == pytest.approx(np.clip(fraction, -1, 1) * v, abs=1e-4 * delta)
    assert values.var() == pytest.approx(delta**2 / 12, rel=1e-3)


@given(
    st.sampled_from([PaperQuantizer, DitherQuantizer]),
    st.integers(1, 32),
    st.floats(-1e100, 1e100),
    st.floats(0, 1, exclude_max=True),
    st.sampled_from([(0.0, 0.0), (-1.0, 1.0), (100.0, 1800.0), (0.0, 1e-300)]),
)
def test_a_level_always_fits_its_bits(kind, bits, label, noise, ends):
    level = kind(bits, *ends).encode(label, noise)
    assert level == int(level)
    assert 0 <= level < 2**bits


@pytest.mark.parametrize("dimension", [1, 2, 11, 256])
@pytest.mark.parametrize("quantizer", ["paper", "dither"])
def test_the_default_laws_meet_the_theorem(dimension, quantizer):
    ns = [10**power for power in range(2, 40, 4)]
    ks = [compute_default_k(n, dimension, quantizer, 1) for n in ns]
    vs = [compute_default_half_range(n, 1.0, quantizer, 1) for n in ns]
    vanishing = [[k / n for k, n in zip(ks, ns, strict=True)]]
    vanishing.append([v * v / k for v, k in zip(vs, ks, strict=True)])
    assert all(a < b for growing in (ks, vs) for a, b in pairwise(growing))
    assert all(a > b for ratios in vanishing for a, b in pairwise(ratios))
    assert max(ratios[-1] for ratios in vanishing) < 1e-8
    assert vs[-1] / vs[0] == pytest.approx(math.sqrt(19))


def test_draws_are_uniform_independent_and_the_same_one_by_one():
    sensors = np.arange(20_000, dtype=np.uint64)
    first, second = (draw(5, RandomStream.QUANTIZER, sensors, message) for message in (0, 1))
    assert stats.kstest(first, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.03
    assert [draw(5, RandomStream.QUANTIZER, sensor, 0) for sensor in range(50)] == first[
        :50
    ].tolist()
