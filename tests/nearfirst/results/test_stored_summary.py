"""A stored summary is validated against its schema, and older runs get today's columns."""

import json
from pathlib import Path

import pytest

from nearfirst.storage.run_directory import read_columns, read_summary
from protocol.errors import UsageError

RELEASES = Path(__file__).parents[2] / "compatibility"


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["notes"], None, "'notes' must be list, got None"),
        (["runs"], {}, "'runs' is empty"),
        (["link", "speed"], 1, "speed"),
        (["lost_sensors"], [{"id": 1, "reason": "left"}], "lacks 'name'"),
        (["runs", "poll", "used", "k"], "3", "'runs.poll.used.k' must be int, got '3'"),
        (["differences", "exact", "mse"], {"mean": 0}, "lacks 'ci_low'"),
        (["runs", "poll", "settings", "access"], "all", "must be an access mode, got 'all'"),
        (["runs", "poll", "per_query", "sensors_asked"], None, "sensors_asked' must be"),
    ],
)
def test_invalid_value_is_named(tmp_path, keys, value, message):
    parent = summary = json.loads((RELEASES / "0.2.0/comparison/summary.json").read_text())
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = value
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(UsageError, match=f"summary.json is not as nearfirst wrote it.*{message}"):
        read_summary(tmp_path)


def test_run_without_sensors_asked_queried_all_sensors():
    directory = RELEASES / "0.1.0" / "run"
    assert read_summary(directory)["per_query"]["sensors_asked"] == 8
    columns = read_columns(directory / "queries.csv", ["query", "sensors_asked"], [])
    assert columns["sensors_asked"].tolist() == [8] * 26
