"""A node's summary reveals no individual: not by a label, a count or a subtraction."""

import json

import numpy as np
import pandas as pd
import pytest

import metalp
from metalp import Settings, combine_summaries, summarize
from metalp.statistics.partitions import X_VARIANCE
from tests.metalp import reference_implementation as reference
from tests.metalp.patients import make_patient_table

ROW_INDICES = np.arange(200)


@pytest.fixture
def patients():
    return make_patient_table()


def get_entries(summary):
    return {entry["name"]: entry for entry in summary["variables"]}


@pytest.mark.parametrize("paper", [False, True])
@pytest.mark.parametrize("target", ["recovered", "dose", "sex", "diagnosis", "email", "phone"])
def test_only_a_two_valued_column_sends_its_labels_by_default(patients, target, paper):
    # 30 patients are within the limit on a target's classes.
    rows = patients[:180].assign(clinic="St Mary")
    summary = summarize(rows, Settings(target, categorical=("phone",), paper=paper))
    text = json.dumps(summary)
    private_cells = {*rows.email, *rows.diagnosis, *rows.clinic}
    assert not [cell for cell in private_cells if cell in text]
    assert not [phone for phone in rows.phone if f" {phone}" in text or f"[{phone}" in text]
    assert '["female", "male"]' in text
    for name in {"email", "phone", "diagnosis"} - {target}:
        entry = get_entries(summary)[name]
        assert entry.keys() == {"name", "withheld", "n", "type", "test", "set_aside"}
        assert entry["test"].keys() == {"n", "p", "effect"}


@pytest.mark.parametrize("target", ["email", "phone"])
def test_a_constant_target_is_private(patients, target):
    summary = summarize(patients[:6], Settings(target))
    assert (summary["rows"], summary["classes"]) == (6, [])


def test_a_private_column_is_still_screened(patients):
    settings = Settings("recovered", ("diagnosis", "dose"))
    result = combine_summaries({"clinic": summarize(patients, settings)}, settings)
    expected = metalp.screen(patients, "recovered")["diagnosis"]
    assert result.selected[0] == "diagnosis"
    assert result["diagnosis"].p == pytest.approx(expected.p, rel=1e-6, abs=0)
    assert result["diagnosis"].effect == pytest.approx(expected.effect)


def test_suppression_does_not_make_a_column_two_valued():
    names = ["ann"] * 10 + ["bob"] * 10 + ["cy"]
    for target in ("y", "name"):
        summary = summarize({"name": names, "y": np.arange(21) % 2}, Settings(target))
        assert summary["rows"] >= 20
        assert "bob" not in json.dumps(summary)


@pytest.mark.parametrize(
    ("person_column", "cluster", "is_named"),
    [
        (None, None, True),
        ("email", None, False),
        (None, "email", False),
        ("email", "row", False),  # a request cannot replace the owner's column
    ],
)
def test_min_count_counts_persons(patients, person_column, cluster, is_named):
    summary = summarize(
        patients.assign(row=patients.index),
        Settings("recovered", ("diagnosis",), cluster=cluster),
        person_column=person_column,
        share_labels=["diagnosis"],
    )
    levels = get_entries(summary)["diagnosis"]["levels"]
    assert levels == ["asthma", "flu", "gout", *["kuru"] * is_named]


def test_every_threshold_counts_persons(patients):
    is_first = patients.index < 6
    table = patients.assign(
        outcome=np.where(is_first, "died", np.where(patients.recovered, "well", "ill")),
        flag=is_first,
        present=patients.dose.where(is_first),
        absent=patients.dose.mask(is_first),
        outlier=np.where(is_first, 9, patients.index % 2),
    )
    policy = {"person_column": "email", "share_labels": ["outcome"]}
    entries = get_entries(summarize(table, Settings("recovered"), **policy))
    assert entries["email"] == {"name": "email", "withheld": False, "set_aside": "identifier"}
    assert entries["flag"]["set_aside"] == entries["present"]["set_aside"] == "withheld"
    assert (entries["absent"]["n"], entries["absent"].get("missing_rows")) == (360, None)
    assert entries["outlier"]["type"] == "binary"
    assert summarize(table, Settings("outcome"), **policy)["classes"] == ["ill", "well"]
    assert summarize(table[:24], Settings("dose"), **policy)["rows"] == 0
    with pytest.raises(metalp.InputError, match="'email' identifies persons"):
        summarize(table, Settings("email"), **policy)


def test_rows_without_an_id_count_as_one_person(patients):
    patients.loc[:5, "email"] = None
    settings = Settings("recovered", ("diagnosis",), cluster="email")
    assert "kuru" not in json.dumps(summarize(patients, settings, share_labels=["diagnosis"]))


def test_one_person_with_most_of_the_rows_is_not_a_frequent_value():
    person = np.maximum(ROW_INDICES - 150, 0)
    table = {"person": person, "x": person == 0, "y": ROW_INDICES % 2}
    entry = get_entries(summarize(table, Settings("y"), person_column="person"))["x"]
    assert entry["set_aside"] == "withheld"


def make_small_cell_table(suppressed_row):
    """In every column, `suppressed_row` alone is in its cell. It would otherwise be typical."""
    is_suppressed = suppressed_row == ROW_INDICES
    ordinary = np.where(ROW_INDICES < 120, 1.0, 2.0 * (ROW_INDICES % 3 == 0))
    labels = np.where(ROW_INDICES < 120, "p", np.where(ROW_INDICES % 3, "q", "r"))
    is_skipped = ROW_INDICES >= 180
    return pd.DataFrame(
        {
            "y": ROW_INDICES % 2,
            "rare_level": np.where(is_suppressed, "secret", labels),
            "private_rare_level": np.where(is_suppressed, "secret", labels),
            "missing_level": np.where(is_suppressed, None, labels),
            "level_and_missing": np.where(is_skipped, None, np.where(is_suppressed, "z", labels)),
            "missing_number": np.where(is_suppressed, np.nan, ordinary),
            "outlier": np.where(is_suppressed, 9, ordinary),
            "outlier_and_missing": np.where(
                is_skipped, np.nan, np.where(is_suppressed, 9, ordinary)
            ),
            "flag": is_suppressed,
            "only_value": np.where(is_suppressed, 1.0, np.nan),
        }
    )


@pytest.mark.parametrize("paper", [False, True])
def test_the_summary_does_not_depend_on_the_class_of_a_suppressed_row(paper):
    """Rows 0 and 1 have different classes, so no calculation can recover the suppressed one's."""
    share_labels = ["rare_level", "missing_level", "level_and_missing"]
    first, second = (
        summarize(make_small_cell_table(row), Settings("y", paper=paper), share_labels=share_labels)
        for row in (0, 1)
    )
    reference.assert_close(first, second)
    entries = get_entries(first)
    assert all(entry["withheld"] for entry in entries.values())
    assert sum("statistics" in entry for entry in entries.values()) == 6


def test_ties_do_not_reveal_the_number_of_imputed_values():
    x = np.random.default_rng(0).normal(size=200)
    table = {str(count): np.where(count > ROW_INDICES, np.nan, x) for count in range(5)}
    entries = summarize(table | {"y": ROW_INDICES % 2}, Settings("y"))["variables"]
    assert len({entry["statistics"]["margins"][X_VARIANCE] for entry in entries}) == 1


def test_missingness_does_not_reveal_a_class_with_few_values():
    def summarize_with(value_count):
        is_present = (ROW_INDICES % 2 == 1) | (2 * value_count > ROW_INDICES)
        table = {"y": ROW_INDICES % 2, "x": np.where(is_present, ROW_INDICES / 7, np.nan)}
        return summarize(table, Settings("y"))

    assert summarize_with(1) == summarize_with(4) != summarize_with(5)
    result = combine_summaries({"clinic": summarize_with(4)}, Settings("y"))
    assert result.missingness[0].predicts


@pytest.mark.parametrize("rare_value", ["secret", 9])
def test_the_summary_does_not_depend_on_the_rows_of_a_rare_target_value(rare_value):
    common_values = ["a", "b", "c"] if rare_value == "secret" else [0, 1, 2]
    x = np.random.default_rng(0).normal(size=94)

    def summarize_with(rare_count):
        table = {"x": x[: 90 + rare_count], "y": common_values * 30 + [rare_value] * rare_count}
        return summarize(table, Settings("y"), share_labels=["y"])

    assert summarize_with(1) == summarize_with(4)
    notes = combine_summaries({"clinic": summarize_with(1)}, Settings("y")).notes
    assert "clinic withheld the rows of a rare class of the target." in notes


@pytest.mark.parametrize("seed", range(40))
def test_no_count_or_difference_of_counts_is_small(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(10, 120)

    def draw_column(values):
        probabilities = rng.dirichlet(np.full(len(values) + 1, 0.6))
        return [
            [*values, None][index]
            for index in rng.choice(len(values) + 1, row_count, p=probabilities)
        ]

    table = {"y": draw_column("abc"), "text": draw_column("pqrstu"), "x": draw_column([0, 1, 2, 7])}
    summary = summarize(table, Settings("y"), share_labels=["y", "text"])
    counts = [summary["rows"], summary.get("rows_without_target") or 0, *summary["class_counts"]]
    for entry in summary["variables"]:
        present_count = entry.get("statistics", entry).get("n", 0)
        missing_count = entry.get("missing_rows", 0)
        level_counts = entry.get("level_counts") or [present_count]
        counts += [*level_counts, missing_count, summary["rows"] - present_count]
        assert sum(level_counts) == present_count
        assert summary["rows"] - present_count == missing_count or "n" not in entry
    assert all(count == 0 or count >= 5 for count in counts)


def test_rare_levels_are_pooled_if_the_pool_is_large_enough():
    labels = np.where(ROW_INDICES < 8, ROW_INDICES // 2, 8 + ROW_INDICES % 2).astype(str)
    table = {"x": labels, "y": ROW_INDICES % 3 == 0}
    summary = summarize(table, Settings("y"), share_labels="x")
    entry = get_entries(summary)["x"]
    assert (entry["levels"], entry["level_counts"]) == (["8", "9", None], [96, 96, 8])
    assert "too few persons: x at a." in " ".join(
        combine_summaries({"a": summary}, Settings("y")).notes
    )


def test_a_small_table_sends_only_the_scores_that_enough_rows_support():
    x, y = [0.3, 0.1, 0.7, 0.5, 0.9, 0.2, 0.8], [1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5]
    lp = get_entries(summarize({"x": x, "y": y}, Settings("y")))["x"]["statistics"]["lp"]
    assert [value for (value,) in lp] == [
        *map(pytest.approx, reference.compute_lp(x, y)[:2]),
        None,
        None,
    ]
    assert summarize({"x": x[:4], "y": y[:4]}, Settings("y"))["variables"] == []
