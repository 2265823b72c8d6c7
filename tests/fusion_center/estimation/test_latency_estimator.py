from fusion_center.estimation.latency_estimator import LatencyEstimator


def test_probe_latency_spike_marks_only_outlier_as_slow():
    latency_estimator = LatencyEstimator()
    latencies_s = [0.002] * 50 + [0.060 + 1e-4 * index for index in range(300)] + [0.5]
    for sensor_index, latency_s in enumerate(latencies_s):
        latency_estimator.record_probe_latency(sensor_index, latency_s)
    assert latency_estimator.slow_sensors == {350: 0.5}
    assert 0.089 < latency_estimator.get_max_latency_s() < 0.5


def test_one_outlier_raises_max_latency_but_not_typical_latency():
    latency_estimator = LatencyEstimator()
    for number in range(50):
        latency_estimator.record_round_latency(number, 2.0 if number == 20 else 0.004)
    assert (
        latency_estimator.get_typical_latency_s()
        == latency_estimator.get_typical_latency_s(k=1)
        == 0.004
    )
    assert latency_estimator.get_max_latency_s() >= 2.0
