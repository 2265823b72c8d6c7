"""Identifiers and coordinates are recognized by their names."""

import numpy as np
import pandas as pd
import pytest

from metalp.data.identifiers import is_numeric_identifier
from nearfirst.experiment import Experiment
from nearfirst.tables.to_dataset import dataset_from_arrays, read_dataset
from protocol.coordinates import find_coordinate_indices

COUNTERS = ["RECORD", "#", "rownames", "id", "plotID", "No.", "Sample Number", "Unnamed: 0"]
VARIABLES = ["year", "Age", "day", "time", "t", "depth", "yearID", "day_no", "humid", "Jahr"]


def test_counters_are_excluded_and_variables_are_features(tmp_path):
    names = [*COUNTERS, *VARIABLES, "y"]
    names[:2] = names[1::-1]  # a leading # must not be taken for a comment mark
    rows = [names, *([str(row)] * len(names) for row in range(1, 30))]
    (path := tmp_path / "data.csv").write_text("\n".join(map(",".join, rows)))
    assert list(read_dataset(path, target="y", features=None).features) == VARIABLES


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("RECORD", [*range(500, 520), *range(20)], True),  # a logger's restart
        ("site_id", [1, 1, 2, 2], False),
        ("id", [1.5, 2.5], False),
        ("price_index", [100, 104, 97], False),
        ("customer_id", [100, 104, np.nan, 97], True),
    ],
)
def test_values_must_confirm_the_name(name, values, expected):
    assert is_numeric_identifier(name, np.array(values, float)) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["lon", "lat"], (1, 0)),
        (["Latitude (°N)", "height", "LONG"], (0, 2)),
        (["decimalLongitude", "decimalLatitude"], (1, 0)),
        (["lng", "y"], (1, 0)),
        (["latency", "salon"], None),
        (["start_lat", "start_lon", "end_lat", "end_lon"], None),
    ],
)
def test_coordinate_names(names, expected):
    assert find_coordinate_indices(names) == expected


@pytest.mark.parametrize("features", [None, ["lon", "lat"], ["lat", "lon"]])
def test_great_circle_takes_coordinates_by_name(tmp_path, features):
    (data := tmp_path / "data.csv").write_text("lon,height,lat,y\n25,,60,1\n26,5,61,2\n")
    (queries := tmp_path / "queries.csv").write_text("lat,lon\n59,24\n")
    experiment = Experiment.from_options(
        data, target="y", features=features, queries=queries, metric="great-circle"
    )
    assert experiment.data.x.tolist() == [[60, 25], [61, 26]]
    assert experiment.queries.x.tolist() == [[59, 24]]


def test_only_great_circle_reorders_a_frame():
    data = dataset_from_arrays(pd.DataFrame({"lon": [25], "lat": [60]}), [1])
    assert data.reorder_for_metric("great-circle").x.tolist() == [[60, 25]]
    assert data.reorder_for_metric("euclidean").x.tolist() == [[25, 60]]
