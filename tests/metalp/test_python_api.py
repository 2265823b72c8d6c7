"""A result as a Python object, its figures and report, and the input types of `screen`."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import metalp
from tests.metalp import reference_implementation as reference
from tests.metalp.patients import make_patient_table


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(reference.make_mixed_table(4000, seed=1)).assign(constant=1)


@pytest.fixture(scope="module")
def result(frame):
    return metalp.screen(frame, "y")


def test_a_result_is_a_collection_of_variables(result):
    assert [variable.name for variable in result] == [
        v["name"] for v in result.to_dict()["variables"]
    ]
    assert len(result) == 7
    assert all(variable in result and variable.name in result for variable in result)
    assert "constant" not in result
    assert "y" not in result
    with pytest.raises(KeyError, match="set aside: constant"):
        result["constant"]


def test_lookup_by_name_does_not_scan_the_variables(frame):
    result = metalp.screen(frame, "y")
    price = result["price"]
    vars(result)["variables"] = None
    assert result["price"] is price


def test_to_pandas_is_the_ranking(result):
    ranking = result.to_pandas()
    expected = pd.DataFrame(result.to_dict()["variables"]).drop(columns=["lp", "pooled"])
    pd.testing.assert_frame_equal(ranking, expected)
    assert ranking.name[ranking.selected].tolist() == result.selected
    empty = metalp.screen({"x": [1, 1]}, [0, 1]).to_pandas()
    assert (len(empty), list(empty)) == (0, list(ranking))


def test_the_notebook_table_escapes_names(frame):
    html = metalp.screen(frame.rename(columns={"wide": "<script>"}), "y")._repr_html_()
    assert html.count("<tr") == 1 + 7
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_the_report_is_saved_and_not_overwritten(tmp_path, frame):
    result = metalp.screen(frame, "y", features=["flag"])
    path = tmp_path / "report.html"
    path.write_text("earlier")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        result.save_report(path)
    assert path.read_text() == "earlier"
    result.save_report(path, overwrite=True)
    assert path.read_text().count('src="data:image/png') == len(result.draw_figures()) == 4


def test_a_pickled_result_excludes_the_table(frame, result):
    data = pickle.dumps(result)
    assert len(data) < frame.price.nbytes
    restored = pickle.loads(data)
    assert restored.to_dict() == result.to_dict()
    assert restored.plot()._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(metalp.InputError, match="figures=True"):
        restored.plot("scores")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["pie"], "kind must be one of"), (["scores", "city"], "'scores' figure of 'city'")],
)
def test_a_figure_that_cannot_be_drawn_is_refused(result, arguments, message):
    with pytest.raises(metalp.InputError, match=message):
        result.plot(*arguments)


def test_the_interval_figure_names_contrast_classes():
    rng = np.random.default_rng(0)
    species = np.repeat(["ant", "bee", "cat"], 300)
    table = {
        "x": rng.normal(2.0 * (species == "cat")),
        "fur": np.where(rng.random(900) < 0.1 + 0.8 * (species == "bee"), "yes", "no"),
        "species": species,
    }
    result = metalp.screen(table, "species")
    assert [t.get_text() for t in result.plot(variables="x").axes[0].texts] == ["species = cat"]
    labels = [axes.texts[0].get_text() for axes in result.plot(variables="fur").axes]
    assert labels == ["yes; species = bee", "yes; species = cat"]


def get_plotted_levels(figure):
    """The heights of the horizontal segments: the class proportions, or the medians."""
    return [start[1] for start, _ in figure.axes[0].collections[0].get_segments()]


def test_the_target_plot_shows_the_target_per_quantile_bin():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=2000), "color": rng.choice(["red", "tan"], 2000)})
    number = np.sin(3 * frame.x) + rng.normal(size=2000)
    bins = pd.qcut(frame.x, 20)
    result = metalp.screen(frame, number > 0)
    expected = (number > 0).groupby(bins).mean().tolist()
    assert get_plotted_levels(result.plot("target", "x")) == pytest.approx(expected)
    expected = (number > 0).groupby(frame.color).mean().tolist()
    assert get_plotted_levels(result.plot("target", "color")) == pytest.approx(expected)
    expected = number.groupby(bins).quantile(0.5, "lower").tolist()
    assert get_plotted_levels(metalp.screen(frame, number).plot("target", "x")) == expected


def test_a_result_with_only_overall_tests_can_be_shown(tmp_path):
    settings = metalp.Settings("diagnosis")
    summary = metalp.summarize(make_patient_table(), settings)
    result = metalp.combine_summaries({"clinic": summary}, settings)
    result.save_report(tmp_path / "report.html")
    assert "only an overall test" in (tmp_path / "report.html").read_text()
    assert "distribution differs" in result._repr_html_()


@pytest.mark.parametrize("features", [None, ["price", "city"]])
def test_a_lazy_frame_gives_the_answer_of_the_frame(frame, features):
    actual = metalp.screen(pl.from_pandas(frame).lazy(), "y", "site", features=features)
    reference.assert_close(
        actual.to_dict(), metalp.screen(frame, "y", "site", features=features).to_dict()
    )


@pytest.mark.parametrize(
    "convert",
    [
        sparse.csr_matrix,
        sparse.csc_array,
        sparse.coo_array,
        lambda X: pd.DataFrame(X, columns=["x0", "x1", "x2"]).astype(pd.SparseDtype(float, 0)),
    ],
)
def test_a_sparse_matrix_gives_the_answer_of_the_dense_one(frame, convert):
    X = frame[["nights", "flag", "gappy"]].to_numpy(float)
    actual = metalp.screen(convert(X), frame.y, frame.site)
    reference.assert_close(actual.to_dict(), metalp.screen(X, frame.y, frame.site).to_dict())


def test_a_sparse_matrix_is_not_made_dense_at_once():
    X = sparse.random_array((50_000, 100), density=0.01, rng=0)
    tracemalloc.start()
    try:
        result = metalp.screen(X, np.arange(50_000) % 2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(result) == 100
    assert peak_bytes < 8 * 50_000 * 100 / 3


def test_scikit_learn_is_optional():
    code = """
import sys
sys.modules["sklearn"] = None
from metalp import *
import metalp
assert len(screen({"x": [1, 2, 3, 5]}, [0, 0, 1, 1])) == 1
metalp.MetaLPSelector
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stderr.strip().endswith('needs scikit-learn: pip install "nearfirst[sklearn]"')


def test_a_short_numeric_frame_keeps_large_integer_codes_distinct():
    y = np.arange(40) % 2
    frame = pd.DataFrame({"code": 2**60 + y, "x": y / 2, "flag": y == 1})
    result = metalp.screen(frame, y, categorical="code")
    assert result["code"].evidence.levels == (2**60, 2**60 + 1)
