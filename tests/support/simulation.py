"""Queries to a simulated network, checked against brute force."""

import numpy as np

from nearfirst.engines.simulator import Simulator
from protocol.settings import Settings
from tests.support.datasets import is_nearest, make_uniform_dataset

K_10 = Settings(k=10)


def start_eager_network(training):
    return Simulator(is_eager=True).start_network(training)


def make_points(count, dimension=2, seed=1):
    return make_uniform_dataset(count, dimension, seed).x


def run_checked_queries(network, positions, points, settings=K_10, check_first_answer=True):
    """Return the settled records, after checking their neighbors against `positions`."""
    list(network.client.submit_queries(np.asarray(points).tolist(), settings))
    records = [record for record in network.client.settle_queries()[0] if not record.is_warmup]
    assert len(records) == len(points)
    for record in records:
        point, k = points[record.answer.serial], min(settings.k, len(positions))
        assert is_nearest(positions, point, record.answer.neighbors, k)
        assert not check_first_answer or is_nearest(positions, point, record.first_neighbors, k)
    return records
