"""When the Compose client reassigns rows. It must never replace the rows of a user's experiment."""

import importlib

import pytest

from tests.support.compose_project import CHECKOUT

OWN_COHORTS = [5, 6]


@pytest.mark.parametrize(
    ("cohorts", "age_s", "expected_count"),
    [
        ([6, 6, 6], 60, 0),
        ([6, 6, 0], 60, 3),  # a new container
        ([6, 6, 0], 1, 0),  # and more may be starting
        ([6, 6, 5], 60, 3),  # one that missed an assignment
        ([6, 6, 7], 60, 0),  # the start of another client's assignment
        ([7, 7, 0], 60, 0),
        ([], 60, 0),
    ],
)
def test_only_its_own_rows_are_replaced(monkeypatch, cohorts, age_s, expected_count):
    monkeypatch.syspath_prepend(CHECKOUT / "docker")
    live = {"accepts_rows": True, "state": "live", "connected_at": 0, "cohort": 0}
    ignored_sensors = [live | {"state": "lost"}, live | {"accepts_rows": False}]
    status = {
        "now": age_s,
        "sensors": [live | {"cohort": cohort} for cohort in cohorts] + ignored_sensors,
    }
    assert (
        importlib.import_module("client").count_containers_to_assign(status, OWN_COHORTS)
        == expected_count
    )
