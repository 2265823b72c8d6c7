import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.neighbors import KNeighborsRegressor

import nearfirst
from nearfirst import UsageError

rng = np.random.default_rng(0)
X, QUERY_POINTS, Y, TRUE_LABELS = (
    rng.random((20, 2)),
    rng.random((6, 2)),
    rng.random(20),
    rng.random(6),
)
COLUMNS = {"a": X[:, 0], "b": X[:, 1], "level": Y}
SHUFFLED = {"level": TRUE_LABELS, "b": QUERY_POINTS[:, 1], "a": QUERY_POINTS[:, 0]}
EXPECTED = KNeighborsRegressor(3).fit(X, Y).predict(QUERY_POINTS)


def assert_matches_reference(result):
    np.testing.assert_allclose(pd.DataFrame(result.queries).estimate, EXPECTED)
    assert result.summary["per_query"]["mse"] == pytest.approx(
        np.mean((EXPECTED - TRUE_LABELS) ** 2)
    )


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_frames_are_matched_by_name(frame):
    assert_matches_reference(
        nearfirst.simulate(frame(COLUMNS), target="level", queries=frame(SHUFFLED), k=3)
    )


@pytest.mark.parametrize(
    ("rows", "asked"),
    [
        (X, QUERY_POINTS),
        (X.tolist(), QUERY_POINTS.tolist()),
        (X, pd.DataFrame(QUERY_POINTS, columns=["p", "q"])),
        (pd.DataFrame(X, columns=["p", "q"]), QUERY_POINTS),
    ],
)
def test_arrays_are_matched_by_order(rows, asked):
    assert_matches_reference(
        nearfirst.simulate(rows, Y, queries=asked, query_labels=TRUE_LABELS, k=np.int64(3))
    )


def test_files_on_real_processes(tmp_path, new_processes):
    pd.DataFrame(COLUMNS).to_csv(tmp_path / "rows.csv", index=False)
    pd.DataFrame(SHUFFLED).to_parquet(tmp_path / "asked.parquet")
    rows, asked = str(tmp_path / "rows.csv"), tmp_path / "asked.parquet"
    result = nearfirst.run(rows, target="level", queries=asked, k=3)
    assert_matches_reference(result)
    assert new_processes() == []
    assert result.summary["engine"] == "processes"
    labels = [message for message in result.messages if message["kind"] == "label"]
    assert sum(sensor["labels_sent"] for sensor in result.sensors) == len(labels) >= 18


def test_simulation_takes_host_timing_from_a_real_run(tmp_path):
    options = {"sensors": 10, "queries": 30, "k": 2}
    nearfirst.run(**options).save(tmp_path / "real")
    paced, plain = (nearfirst.simulate(like=like, **options) for like in (tmp_path / "real", None))
    assert paced.summary["per_query"]["mse"] == pytest.approx(plain.summary["per_query"]["mse"])
    assert [row["latency_ms"] for row in paced.queries] != [r["latency_ms"] for r in plain.queries]


def test_options_reach_the_network():
    result = nearfirst.simulate(
        sensors=30, queries=5, scheme="quantized", range=2, delay=40, seed=3
    )
    assert result.summary["used"]["V"] == 2
    assert result.summary["seed"] == 3
    assert min(row["latency_ms"] for row in result.queries) >= 80


def test_numbers_can_be_classes():
    result = nearfirst.simulate(X, (Y > 0.5) * 7, classify=True, queries=X[:5], k=1)
    assert [row["estimate"] for row in result.queries] == ["7" if y > 0.5 else "0" for y in Y[:5]]


def test_compare():
    runs = nearfirst.compare(
        X, Y, queries=QUERY_POINTS, query_labels=TRUE_LABELS, k=3, engine="simulator"
    ).runs
    assert_matches_reference(runs["exact"])
    assert runs["poll"].summary["per_query"]["labels"] == 20


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X,), {}, "give the labels as y"),
        ((None, Y), {}, "need X"),
        ((X, Y[:5]), {}, "y has 5"),
        ((X, Y), {"queries": X[:, :1]}, "in the queries"),
        ((X, Y), {"queries": 2.5}, "queries must be"),
        ((X, Y), {"query_labels": Y}, "query_labels go with"),
        ((X, Y), {"k": 99}, "only 16 sensors"),
        ((X, Y), {"weights": "distance"}, "weighting="),
        ((X, Y), {"weights": [1, 2], "standardize": True}, "leave out weights"),
        ((X, Y), {"center": "127.0.0.1:1", "loss": 0.1}, "its own link"),
        ((X, Y), {"reading": nearfirst.ReadOptions(missing=-999)}, "applies to files"),
        (("a.csv",), {"target": "y", "reading": {"sheet": 1}}, "must be a nearfirst.ReadOptions"),
        ((X, Y), {"plugins": "absent.py"}, "the plug-in absent.py"),
    ],
)
def test_invalid_arguments_raise_before_any_process_starts(
    arguments, options, message, new_processes
):
    with pytest.raises(UsageError, match=message):
        nearfirst.run(*arguments, **options)
    assert new_processes() == []


def test_unknown_option_raises():
    with pytest.raises(TypeError, match="did you mean 'standardize'"):
        nearfirst.simulate(standardise=True)


def test_classes_are_saved_for_queries_without_true_labels(tmp_path):
    result = nearfirst.simulate([0, 1, 5], ["low", "low", "high"], queries=[0.2, 4], k=1)
    saved = pd.read_csv(result.save(tmp_path) / "queries.csv")
    assert saved.estimate.tolist() == ["low", "high"]
    assert result.summary["per_query"]["accuracy"] is None
