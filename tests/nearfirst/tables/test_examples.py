"""Files, arrays and frames become the same examples, under the same checks."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from nearfirst.tables.column_names import match_column
from nearfirst.tables.options import ReadOptions
from nearfirst.tables.to_dataset import dataset_from_arrays, read_dataset
from protocol.errors import UsageError


@pytest.fixture
def read(tmp_path):
    def read_text(content, target="y", features=None, **keywords):
        path = tmp_path / "data.csv"
        path.write_text(content)
        return read_dataset(path, target=target, features=features, **keywords)

    return read_text


def test_incomplete_rows_are_left_out_and_counted(read):
    dataset = read("a,b,y\n1,2,3\n,5,6\n\n7,8,NA\n9,10,11\n", "Y ", ["B", "a"])
    assert dataset.ids.tolist() == [0, 3]
    assert dataset.x.tolist() == [[2, 1], [10, 9]]
    assert dataset.y.tolist() == [3, 11]
    assert (dataset.features, dataset.target) == (("b", "a"), "y")
    assert "2 of 4 rows" in dataset.notes[0]


def test_default_features_exclude_text_and_row_numbers(read):
    dataset = read(",a,site,y\n0,1,p,u\n1,2,q,v\n")
    assert dataset.features == ("a",)
    assert "'unnamed 1', 'site'" in dataset.notes[0]
    assert dataset.has_classes
    assert dataset.y.tolist() == ["u", "v"]


def test_an_identifier_is_a_feature_only_if_it_is_named(read):
    content = "plot_id,year,site_id,y\n31,2001,1,5\n17,2002,1,6\n"
    assert read(content).features == ("year", "site_id")
    assert read(content, features=["plot_id"]).x.tolist() == [[31], [17]]


def test_invalid_text_in_unused_column_is_ignored(read):
    assert len(read("a,b,y\n1,2,3\n4,?,6\n7,8,9\n", features=["a"])) == 3


@pytest.mark.parametrize(
    ("content", "features", "message"),
    [
        ("a,b,y\n1,2,3\n4,?,6\n7,8,9\n", None, r"'b' has '\?' in data row 2"),
        ("a,y\n1,3\n4,-\n7,9\n", None, "'y' has '-' in data row 2.*--missing"),
        ("a,b,y\n1,p,3\n4,q,6\n", ["b"], "'b' has 'p' in data row 1"),
        ("a,y\n1,3\n-inf,6\n", None, "'a' has -inf in data row 2"),
        ("a,y\n1,3\n2,1e999\n", None, "'y' has inf in data row 2"),
        ("a,y\n1,\n,6\n", None, "no row is usable"),
        ("a,y\np,1\nq,2\n", None, "no numeric column"),
        ("a,y\n1,2\n", ["y"], "both the target and a feature"),
        ("a,y\n1,2\n", ["a", "A"], "twice"),
        ("depth,y\n1,2\n", ["detph"], "did you mean 'depth'"),
        ("a,y\n1,cat\n2,dog\n3,cat\u200b\n", None, "in data row 3, and 'cat'"),
        ("a,y\n1,Cat\n2,dog\n3,cat\n", None, "'cat' in data row 3, and 'Cat'.*--text y"),
    ],
)
def test_bad_examples(read, content, features, message):
    with pytest.raises(UsageError, match=message):
        read(content, features=features)


def test_text_makes_any_labels_classes(read):
    dataset = read("a,y\n1,A\n2,a\n3,01\n", options=ReadOptions(text=("y",)))
    assert dataset.y.tolist() == ["A", "a", "01"]


def test_query_indices_match_row_indices(read):
    query = {"features": ["a"], "labels_optional": True}
    assert read("a\n1\n2\n", **query, options=ReadOptions(text=("y",))).y is None
    np.testing.assert_equal(read("a,y\n1,\n2,5\n", **query).y, [np.nan, 5])
    assert read("a,y\n1,\n2,u\n", **query).y.tolist() == [None, "u"]
    with pytest.raises(UsageError, match="'a' has no value in data row 2"):
        read("a,y\n1,4\n,5\n", **query)


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_frames(frame):
    data = frame({"a": [1.5, None, 3.0], "y": [4, 5, 6], "kind": ["1", "2", "1"]})
    dataset = dataset_from_arrays(data, target="Kind")
    assert dataset.x.tolist() == [[1.5, 4], [3, 6]]
    assert (dataset.ids.tolist(), dataset.y.tolist()) == ([0, 2], ["1", "1"])
    assert dataset_from_arrays(data, data["y"], features=["y"]).y.tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    "categories", [pd.Categorical, lambda v: pl.Series(v, dtype=pl.Categorical)]
)
def test_categorical_labels(categories):
    assert dataset_from_arrays([1, 2, 3], categories(["u", None, "v"])).y.tolist() == ["u", "v"]


def test_arrays_and_lists():
    dataset = dataset_from_arrays([[1, 2], [None, 4], [5, 6], [7, 8]], ["u", "v", np.nan, "w"])
    assert dataset.x.tolist() == [[1, 2], [7, 8]]
    assert (dataset.features, dataset.y.tolist()) == (("x0", "x1"), ["u", "w"])
    assert dataset_from_arrays(np.arange(3)).x.shape == (3, 1)
    assert dataset_from_arrays(np.ma.masked_equal([1, -9, 3], -9)).ids.tolist() == [0, 2]
    assert dataset_from_arrays(np.eye(2, dtype=bool)).x.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([], None, "empty"),
        ([[1, 2], [3]], None, "differ in length"),
        (np.zeros((2, 2, 2)), None, "shape"),
        ([1, 2], [1], "2 rows, but y has 1"),
        ([1, 2], np.eye(2), "one value for each row"),
        ([1, np.inf], None, "inf in data row 2"),
        ([1, "two", 3], None, "'two' in data row 2"),
        (pd.DataFrame({"a": [1, "two", 3]}), None, "'two' in data row 2"),
        ([1, 2, 3], [1.5, "?", 2], r"'\?' in data row 2"),
    ],
)
def test_bad_arrays(x, y, message):
    with pytest.raises(UsageError, match=message):
        dataset_from_arrays(x, y)


def test_match_column():
    columns = ["MM", "mm", "Body Mass"]
    assert match_column("mm", columns) == "mm"
    assert match_column(" body_mass", columns) == "Body Mass"
    with pytest.raises(UsageError, match="'MM', 'mm'"):
        match_column("Mm", columns)


def test_notes_on_queries_name_their_file(tmp_path):
    (path := tmp_path / "ask.csv").write_text("a,y\n1,2\n3,4\n")
    arguments = {"target": "y", "features": ["a"], "options": ReadOptions(footer_rows=1)}
    assert read_dataset(path, **arguments).notes == ("Skipped 1 row at the end.",)
    queries = read_dataset(path, **arguments, labels_optional=True)
    assert queries.notes == ("ask.csv: Skipped 1 row at the end.",)
