"""Data sets and the brute-force truth that tests compare against."""

import csv

import numpy as np

from nearfirst.dataset import Dataset


def make_dataset(x, y=None):
    x = np.asarray(x, float)
    x = x[:, None] if x.ndim == 1 else x
    y = np.arange(len(x), dtype=float) if y is None else np.asarray(y)
    return Dataset(np.arange(len(x)), x, y, tuple(f"x{i}" for i in range(x.shape[1])), "y")


def make_uniform_dataset(row_count, dimension=2, seed=0):
    x = np.random.default_rng(seed).random((row_count, dimension))
    return make_dataset(x, x.sum(axis=1))


def is_nearest(x_by_id, point, neighbor_ids, k):
    """Whether `neighbor_ids` are k nearest of the sensors. Any choice among ties is correct."""
    distances = {id: np.linalg.norm(np.subtract(x, point)) for id, x in x_by_id.items()}
    if len(set(neighbor_ids)) != k or not set(neighbor_ids) <= distances.keys():
        return False
    farthest = max(distances[id] for id in neighbor_ids)
    return all(d >= farthest * (1 - 1e-14) for id, d in distances.items() if id not in neighbor_ids)


def get_positions_by_id(data):
    return dict(zip(data.ids.tolist(), data.x, strict=True))


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
