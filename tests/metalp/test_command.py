"""`nearfirst screen`, from files to the terminal and the output directory."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
import typer

import metalp
from nearfirst.cli.screen import screen_columns
from nearfirst.cli.typer_adapter import expand_groups
from protocol.errors import UsageError
from tests.metalp import reference_implementation as reference


@pytest.fixture
def frame():
    return pd.DataFrame(reference.make_mixed_table(6000, seed=1)).astype({"flag": int})


@pytest.fixture
def run(capsys):
    app = typer.Typer()
    app.command()(expand_groups(screen_columns))

    def run(*arguments):
        typer.main.get_command(app).main([*map(str, arguments)], standalone_mode=False)
        return capsys.readouterr().out

    return run


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a small file take the route of a huge one."""
    monkeypatch.setattr("nearfirst.screening.files._READ_WHOLE_BYTES", 0)
    monkeypatch.setattr("nearfirst.tables.csv_source.BLOCK_BYTES", 2**15)
    monkeypatch.setattr("nearfirst.tables.scan.SAMPLE_BYTES", 2**12)
    monkeypatch.setattr("metalp.data.sources._MAX_CACHED_BYTES", 50_000)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("by", [None, "site"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("files", [1, 5])
def test_sorted_shards_give_the_answer_of_the_frame(run, frame, tmp_path, files, suffix, by):
    ordered = frame.sort_values("price")
    for index, rows in enumerate(np.array_split(range(len(frame)), files)):
        path = tmp_path / f"{index}.{suffix}"
        getattr(ordered.iloc[rows], f"to_{suffix}")(path, index=False)
    data = path if files == 1 else tmp_path
    options = ["--by", by] if by else []
    found = json.loads(run(data, "--target", "Y", "--workers", 2, "--json", *options))
    reference.assert_close(found["variables"], metalp.screen(frame, "y", by).to_dict()["variables"])


@pytest.mark.usefixtures("small_blocks")
def test_a_column_that_turns_to_text_late(run, frame, tmp_path):
    frame = frame.astype({"nights": object})
    frame.loc[5499, "nights"] = "many"
    frame.to_csv(tmp_path / "late.csv", index=False)
    with pytest.raises(UsageError, match="'nights' turns to text in data row 5,500"):
        run(tmp_path / "late.csv", "--target", "y")


def test_terminal_table_and_output_directory(run, frame, tmp_path):
    hostile = "=<script>[/bold]$^$"
    frame.rename(columns={"wide": hostile}).to_csv(tmp_path / "t.csv", index=False)
    out = tmp_path / "out"
    arguments = [tmp_path / "t.csv", "--target", "y", "--by", "site", "--out", out]
    printed = run(*arguments)
    assert re.search(re.escape(hostile) + r" +continuous +6,000 .* spread: wider", printed)

    saved = json.loads((out / "screening.json").read_text())
    assert saved == json.loads(run(*arguments[:-2], "--json"))
    with open(out / "variables.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["effect"]) for row in rows] == [v["effect"] for v in saved["variables"]]
    assert "'" + hostile in [row["name"] for row in rows]
    assert len(pd.read_csv(out / "lp.csv")) == sum(len(v["lp"]) for v in saved["variables"])

    page = (out / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 4
    assert {path.stem for path in out.glob("*.png")} == {
        "scores",
        "partitions",
        "intervals",
        "target",
    }
    with pytest.raises(UsageError, match="not empty"):
        run(*arguments)


@pytest.mark.parametrize("paper", [True, False])
def test_figures_overlay_random_partitions_and_groups(frame, paper):
    result = metalp.screen(frame, "y", "site", paper, figures=True)
    figures = result.draw_figures()
    for name in ("intervals", "partitions"):
        random, grouped = (text.get_text() for text in figures[name].legends[0].texts)
        assert "random partitions" in random
        assert grouped == "by site"
    assert sum(bar.get_height() for bar in figures["partitions"].axes[0].patches) == 6 + 6


def test_nothing_to_screen_still_gives_a_report(run, tmp_path):
    (tmp_path / "t.csv").write_text("y,x\n0,1\n1,1\n")
    assert "x (constant)" in run(tmp_path / "t.csv", "--target", "y", "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--by", "sight"], "no column 'sight'"),
        (["--features", "price,y"], "not a feature"),
        (["--features", ""], "no column to screen"),
        (["--partitions", 0], "at least 1"),
        (["--workers", 0], "at least 1"),
        (["--network"], "needs a file, and --by"),
        (["--center", "127.0.0.1"], "give no file"),
        (["--min-count", 3], "needs --network or --center"),
        (["--network", "--by", "site", "--min-count", 0], "at least 1"),
        (["--network", "--by", "site", "--partitions", 2], "does not go with --network"),
        (["--share-labels", "city"], "needs --network or --center"),
        (["--network", "--by", "site", "--share-labels", "cty"], "no column 'cty'"),
        (["--network", "--by", "site", "--person-column", "site"], "would hold one person"),
        (["--network", "--by", "site", "--cluster", "city"], "'city' occurs in several groups"),
        (
            ["--network", "--by", "site", "--person-column", "city", "--share-labels", "city"],
            "cannot name the --person-column",
        ),
        (["--network", "--by", "price"], "more than 200 processes"),
        (["--scheduler", "nonsense://"], "not an address|needs Dask"),
    ],
)
def test_bad_usage(run, frame, tmp_path, options, message):
    frame.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(UsageError, match=message):
        run(tmp_path / "t.csv", "--target", "y", *options)
