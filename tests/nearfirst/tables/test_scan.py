"""Scans in many small parts give the rows that were written."""

import csv
import gzip
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nearfirst.tables import csv_source, parquet_source, scan
from nearfirst.tables.options import ReadOptions
from nearfirst.tables.scan import read_table, scan_table
from nearfirst.tables.to_dataset import read_dataset
from protocol.errors import UsageError


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(csv_source, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(csv_source, "_TAIL_BYTES", 100)
    monkeypatch.setattr(parquet_source, "_SPAN_BYTES", 1000)
    monkeypatch.setattr(scan, "SAMPLE_BYTES", 500)


def read_partitions(path, columns=None, **options):
    scan = pickle.loads(pickle.dumps(scan_table(path, ReadOptions(**options))))
    reversed_batches = [list(scan.iterate_batches(part, columns)) for part in reversed(scan.parts)]
    batches = [batch for part in reversed(reversed_batches) for batch in part]
    return pa.Table.from_batches(batches, None if columns else scan.schema).to_pydict()


def write_lines(path, header, lines):
    path.write_text("\n".join([header, *lines]) + "\n")
    return path


@pytest.mark.parametrize("seed", range(8))
def test_partitions_cover_every_row_once(tmp_path, seed):
    rng = random.Random(seed)
    notes = ["plain", "two\nlines", 'a "quote"', "a, b; c", "é", None]
    rows = [(n, rng.choice([rng.random(), None]), rng.choice(notes)) for n in range(400)]
    path = tmp_path / "data.csv"
    open_file, encoding = [
        (open, "utf-8"),
        (open, "utf-8-sig"),
        (open, "utf-16"),
        (gzip.open, "utf-8"),
    ][seed % 4]
    with open_file(path, "wt", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=",;\t"[seed % 3])
        writer.writerow(["n", "x", "note"])
        for row in rows:
            writer.writerows([row] + [["", "", ""]] * (rng.random() < 0.02))
    expected = dict(zip(["n", "x", "note"], map(list, zip(*rows, strict=True)), strict=True))
    assert read_partitions(path) == read_table(path).arrow.to_pydict() == expected
    assert read_partitions(path, ["x"]) == {"x": expected["x"]}
    assert (len(scan_table(path).parts) > 5) == (seed % 4 < 2)


def test_late_text_is_reported_with_its_row(tmp_path):
    lines = [f"{n},{'oops' if n == 900 else n}" for n in range(1000)]
    path = write_lines(tmp_path / "data.csv", "a,b", [*lines[:5], "", *lines[5:]])
    with pytest.raises(UsageError, match=r"'b' turns to text in data row 901.*--missing oops"):
        read_partitions(path)
    assert read_partitions(path, ["a"]) == {"a": list(range(1000))}
    assert read_partitions(path, missing="oops")["b"][899:902] == [899, None, 901]
    assert read_partitions(path, text="b")["b"][900] == "oops"


def test_early_text_is_reported_too(tmp_path):
    path = write_lines(tmp_path / "data.csv", "a,b", ["1,2", "3,?", "5,6"])
    with pytest.raises(UsageError, match=r"'\?' in data row 2"):
        read_partitions(path)


def test_a_late_comma_is_not_taken_for_thousands(tmp_path):
    path = write_lines(tmp_path / "data.csv", "a;b", ["1;2"] * 1000 + ["1;2,125"])
    with pytest.raises(UsageError, match="--decimal"):
        read_partitions(path)
    assert read_partitions(path, decimal=",")["b"][-1] == 2.125


def test_late_fractions_and_columns_that_begin_empty(tmp_path):
    path = write_lines(tmp_path / "data.csv", "a,b,c,", ["1,,,"] * 1000 + ["1.5,word,7,x"])
    rows = read_partitions(path)
    assert [column[-1] for column in rows.values()] == [1.5, "word", 7, "x"]
    assert rows == read_table(path).arrow.to_pydict()


def test_totals_at_the_end_of_the_last_part(tmp_path):
    path = write_lines(tmp_path / "data.csv", "a,b", ["x,1"] * 1000 + ["Total,1000"])
    with pytest.raises(UsageError, match="totals"):
        read_partitions(path)
    assert read_partitions(path, footer_rows=1)["b"] == [1] * 1000


def test_a_directory_is_matched_by_column_name(tmp_path):
    write_lines(tmp_path / "1.csv", "a,b", ["1,x"])
    write_lines(tmp_path / "2.csv", "B;A", ["y;2"])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "readme.txt").write_text("notes")
    assert read_partitions(tmp_path) == {"a": [1, 2], "b": ["x", "y"]}
    assert "readme.txt" in scan_table(tmp_path).notes[0]
    write_lines(tmp_path / "3.csv", "a,b,c", ["1,x,2"])
    with pytest.raises(UsageError, match=r"3\.csv.*'c'"):
        scan_table(tmp_path)


def test_partitioned_parquet(tmp_path):
    for city, values in {"Bern": list(range(1000)), "Sion": [0.5]}.items():
        (tmp_path / f"city={city}").mkdir()
        pq.write_table(pa.table({"n": values}), tmp_path / f"city={city}/0.parquet", 100)
    assert len(scan_table(tmp_path).parts) > 2
    assert read_partitions(tmp_path) == {
        "n": [*range(1000), 0.5],
        "city": ["Bern"] * 1000 + ["Sion"],
    }
    assert read_partitions(tmp_path, ["city"])["city"][-2:] == ["Bern", "Sion"]


def test_variant_spelling_is_refused_only_in_used_column(tmp_path):
    path = write_lines(tmp_path / "data.csv", "a,b,y", ["male,1,5", "female,2,6", "Male.,3,7"])
    with pytest.raises(UsageError, match=r"'Male\.' in data row 3, and 'male'"):
        scan_table(path).validate_columns()
    assert read_dataset(path, target="y", features=None).x.tolist() == [[1], [2], [3]]
