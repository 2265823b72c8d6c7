"""Irregular files give the right values, or an error that names the cause and a working option."""

import re
import shlex
from datetime import time

import pytest

from nearfirst.tables.options import ColumnSelection, ReadOptions
from nearfirst.tables.scan import read_table, scan_table
from nearfirst.tables.to_dataset import read_dataset
from protocol.errors import UsageError

LOG_HEADER = "time,temp\n"
LOG_ROWS = [f"2024-05-01T10:0{minute}:00,2{minute}.5\n" for minute in range(6)]
LOG_VALUES = [20.5, 21.5, 22.5, 23.5, 24.5, 25.5]
LOG_START, LOG_END = "".join(LOG_ROWS[:3]), "".join(LOG_ROWS[3:])
LOGGER_HEADER = (
    '"TOA5","Hut","CR6","7","Std"\n"time","temp","rh"\n"TS","degC","%"\n"","Avg","Smp"\n'
)
LOGGER_ROWS = '"2024-06-01 10:00:00",15.5,54\n"2024-06-01 10:01:00",16.5,55\n' * 3


@pytest.fixture
def write_file(tmp_path):
    def write_content(content):
        (path := tmp_path / "data.csv").write_bytes(content.encode())
        return path

    return write_content


def read_column(path, name, **options):
    """The column's values, which must be the same for a whole read and for a scan."""
    arguments = path, ReadOptions(**options), ColumnSelection((name,))
    (table := read_table(*arguments)).validate_columns()
    scan = scan_table(*arguments)
    batches = [batch for part in scan.parts for batch in scan.iterate_batches(part, [name])]
    values = table.arrow[name].to_pylist()
    assert [value for batch in batches for value in batch[name].to_pylist()] == values
    return values


READABLE = {
    "semicolons and decimal commas": ("a (%);b\n67,4;1009,7\n74,4;1016,9\n", "b", [1009.7, 1016.9]),
    "titles with commas": ("Rain, 2024\nOslo, Norway\na;b\n1,5;2\n3,5;4\n", "a", [1.5, 3.5]),
    "tabs and addresses": ("a\tb\n1 Elm St, Ayr, UK\t2\n9 Oak Rd, Ely, UK\t4\n", "b", [2, 4]),
    "one column of decimal commas": ("a\n1,5\n2,5\n", "a", [1.5, 2.5]),
    "quoted decimal commas": ('a,b\n"1,5",1\n"2,5",2\n', "a", [1.5, 2.5]),
    "thousands": ('a,b\n"400,500,600",1\n"1,500,600",2\n', "a", [400500600, 1500600]),
    "numeric names": ("fat,900,910\n12.1,0.3,0.4\n13.4,0.5,0.6\n", "fat", [12.1, 13.4]),
    "years as names": ("land,2019,2020\nFiji,1.5,2\nPeru,3.5,4\n", "2019", [1.5, 3.5]),
    "DOS end-of-file mark": ("a,b\r\n1,2.5\r\n2,6.2\x1a", "b", [2.5, 6.2]),
    "DOS end-of-file line": ("a,b\r\n1,2.5\r\n2,6.2\r\n\x1a", "b", [2.5, 6.2]),
    "two rows of units": (LOGGER_HEADER + LOGGER_ROWS, "temp", [15.5, 16.5] * 3),
    "repeated header": (LOG_HEADER + LOG_START + LOG_HEADER + LOG_END, "temp", LOG_VALUES),
    "repeated units": ((LOGGER_HEADER + LOGGER_ROWS) * 2, "temp", [15.5, 16.5] * 6),
    "comments": (
        "# Rain\n# \n# day,  mm\n# \n  1,  59\n# moved\n  2,  16\n  3,  7\n",
        "mm",
        [59, 16, 7],
    ),
    "aligned comments": ("a b\n1 2\n# 3 4\n5 6\n7 8\n", "b", [2, 6, 8]),
    "NUL after text": ("a,b\nx\0,1\n" + "y,2\n" * 50, "a", ["x"] + ["y"] * 50),
    "short row": ("a,b,c\n1,2,3\n4,5\n6,7,8\n9,1,2\n", "c", [3, None, 8, 2]),
    "row names of R": ('"a" "b"\n"1" 5 6\n"2" 7 8\n', "a", [5, 7]),
    "fixed width": (
        "id name      mm\n-- -------- ---\n01 Ely        5\n02 Cold Ash 120\n03 Ayr       17\n",
        "mm",
        [5, 120, 17],
    ),
    "fixed width, blank cell": (
        "  a    b    c\n1.5   10  7.0\n2.5       8.0\n3.5   30  9.0\n",
        "b",
        [10, None, 30],
    ),
    "fixed width, long names": (
        "air temp  wind speed\n     1.5           2\n     3.5           4\n",
        "wind speed",
        [2, 4],
    ),
    "ARFF": (
        "% note\n@relation r\n@attribute a real\n@attribute k {u,v}\n@data\n1,u\n?,v\n",
        "a",
        [1, None],
    ),
    "genotypes": (
        "g,b\nAA,1\nAa,2\naa,3\nAaBb,4\nAABB,5\n",
        "g",
        ["AA", "Aa", "aa", "AaBb", "AABB"],
    ),
    "months": ("m,b\n2021 Dec,1\n2022 Jan,2\n", "m", ["2021-12-01", "2022-01-01"]),
    "quarters": ("q,b\n2021 Q4,1\n2022 Q2,2\n", "q", ["2021-10-01", "2022-04-01"]),
    "times of day": ("t,b\n9:05,1\n10:30,2\n", "t", [time(9, 5), time(10, 30)]),
    "seasons": ("s,b\n2011-12,1\n2012-13,2\n", "s", ["2011-12", "2012-13"]),
    "chronological day-first dates": (
        "d,b\n30/01/24,1\n31/01/24,2\n01/02/24,3\n",
        "d",
        ["2024-01-30", "2024-01-31", "2024-02-01"],
    ),
    "class named total": (
        "k,a,b\nnone,2,7\nsome,3,1\ntotal,5,4\ntotal,8,2\nnone,1,6\nsome,6,3\ntotal,7,5\ntotal,4,1\n",
        "a",
        [2, 3, 5, 8, 1, 6, 7, 4],
    ),
    "class named subtotal": (
        "k,a\nbiopsy,2\nnone,3\nsubtotal resection,9\nnone,1\n",
        "a",
        [2, 3, 9, 1],
    ),
    "last label Total": ("firm,a\nShell,5\nBP,7\nEni,3\nTotal,6\n", "a", [5, 7, 3, 6]),
    "long field": (f'a,b\n1,"{"x " * 99_999}x"\n2,y\n3\n', "a", [1, 2, 3]),
    "long multi-line field": ('a,b\n1,"' + "x;y\n" * 50_000 + '"\n2,y\n', "a", [1, 2]),
}


@pytest.mark.parametrize("kind", READABLE)
def test_file_is_read_without_options(write_file, kind):
    content, name, expected = READABLE[kind]
    assert read_column(write_file(content), name) == expected


SENTINELS = "a,b\n-999,0\n-999.9,0\n" + "-2.5,0\n30,0\n" * 5
AMBIGUOUS = {
    "year first": (
        "a,b\n24/07/20,1\n24/08/02,2\n",
        "--date-order ymd",
        "a",
        ["2024-07-20", "2024-08-02"],
    ),
    "two codes": (SENTINELS, "--missing -999 --missing -999.9", "a", [None, None] + [-2.5, 30] * 5),
    "second code": (
        "a,b\n-999,0\n-888,0\n5,0\n",
        "--missing -999 --missing -888",
        "a",
        [None, None, 5],
    ),
    "list or number": (
        'a,b\n"400,500,600",1\n"410,501,601",2\n',
        "--text a",
        "a",
        ["400,500,600", "410,501,601"],
    ),
    "NUL bytes": (
        LOG_HEADER + LOG_START + "2024-05-01T10:03:00,2" + "\0" * 99 + "\n" + LOG_END + "\0" * 99,
        "--encoding utf-8",
        "temp",
        LOG_VALUES,
    ),
    "wide rows": ("a,b\n1,,,2\n3,,,4\n", "--header-row 0 --data-row 2", "column4", [2, 4]),
    "one wide row": (
        "a,b\n1,2\n3,4,5\n6,7\n8,9\n",
        "--header-row 0 --data-row 2",
        "column2",
        [2, 4, 7, 9],
    ),
    "long header": ("a,b,note\n1,2\n3,4\n", "--header-row 1", "b", [2, 4]),
    "ARFF with strings": (
        "@relation r\n@attribute a real\n@attribute s string\n@data\n1,u\n2,v\n",
        "--header-row 0 --data-row 5",
        "column1",
        [1, 2],
    ),
}


@pytest.mark.parametrize("kind", AMBIGUOUS)
def test_error_names_an_option_that_works(write_file, kind):
    content, flags, name, expected = AMBIGUOUS[kind]
    path = write_file(content)
    with pytest.raises(UsageError, match=re.escape(flags)):
        read_table(path).validate_columns()
    options, arguments = {}, shlex.split(flags)
    for flag, value in zip(arguments[::2], arguments[1::2], strict=True):
        key = flag[2:].replace("-", "_")
        options[key] = (*options.get(key, ()), value) if key == "missing" else value
    options |= {key: int(value) for key, value in options.items() if key.endswith("_row")}
    assert read_column(path, name, **options) == expected


@pytest.mark.parametrize("date", ["31/02/2024", "2023-02-29", "31 Apr 2024"])
def test_nonexistent_date_is_refused(write_file, date):
    valid_date = date.replace("31", "13").replace("29", "13")
    with pytest.raises(UsageError, match=f"'{date}' in data row 3, among dates"):
        read_column(write_file(f"a,b\n{valid_date},1\n{valid_date},2\n{date},3\n"), "a")


def test_short_row_is_counted(write_file):
    path = write_file("1 2 3\n4 5\n6 7 8\n9 1 2\n")
    options = ReadOptions(header_row=0)
    dataset = read_dataset(path, target="column3", features=["column1"], options=options)
    assert dataset.ids.tolist() == [0, 2, 3]
    assert re.search("1 row .*'4 5'", dataset.notes[0])


@pytest.mark.parametrize("separator", ",\t")
def test_unused_lists_do_not_decide_the_decimal_mark(write_file, separator):
    rows = [["a", "tags", "y"], ["1.250", '"1,2"', "1"], ["2.500", '"3,4"', "2"]]
    path = write_file("".join(separator.join(row) + "\n" for row in rows))
    assert read_dataset(path, target="y", features=["a"]).x.tolist() == [[1.25], [2.5]]


def test_lists_beside_decimal_points_are_text(write_file):
    path = write_file('a,b,tags,y\n1.250,0.5,"1,2",1\n2.500,1.5,"3,4",2\n')
    assert read_dataset(path, target="y", features=None).x.tolist() == [[1.25, 0.5], [2.5, 1.5]]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("title", ["Out of the Fog", "Out Of The Fog", *(f"Film {index}" for index in range(22))]),
        ("id", ["12b", *range(23)]),
        ("plot_id", [-999, *range(23)]),
        ("children", ["0", "1", "2", "3+", "1", "2"] * 4),
        ("tags", ['"1,2,3"', '"1,2"', "4"] * 8),
    ],
)
def test_excluded_column_causes_no_refusal(write_file, name, values):
    path = write_file(f"{name},a,y\n" + "".join(f"{value},1.250,2\n" for value in values))
    read_table(path, selection=ColumnSelection(("y",))).validate_columns()
    assert read_dataset(path, target="y", features=None).x.tolist() == [[1.25]] * 24
    with pytest.raises(UsageError, match=name):
        read_dataset(path, target=name, features=["a"])


def test_row_above_the_limit_is_refused(write_file, monkeypatch):
    monkeypatch.setattr("nearfirst.tables.csv_source.BLOCK_BYTES", 2**20)
    with pytest.raises(UsageError, match="row 2 is longer than 1 MB"):
        read_table(write_file("a,b\n1," + "x" * 2**20 + "\n"))
