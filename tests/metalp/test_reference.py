"""Every value that R's LPKsample and metafor give for the reference tables."""

import json

import numpy as np
import pandas as pd
import pytest

import metalp

TABLES = ["ucb_admissions", "titanic", "birthwt"]
METHODS = {"fixed": "FE", "dl": "DL", "reml": "REML"}


def load_reference(shared_data, name):
    directory = shared_data / "metalp"
    return pd.read_csv(directory / f"{name}.csv"), json.loads(
        (directory / f"{name}.json").read_text()
    )


@pytest.mark.parametrize("paper", [True, False])
@pytest.mark.parametrize("name", TABLES)
def test_whole_table(shared_data, name, paper):
    frame, r = load_reference(shared_data, name)
    result = metalp.screen(frame[r["variables"]], frame[r["y"]], paper=paper)
    for variable, cell in r["whole"].items():
        expected = [lp for lp in cell["lp"] if lp is not None]
        assert [s.estimate for s in result[variable].lp] == pytest.approx(expected, abs=1e-9)
        assert result[variable].n == cell["n"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", TABLES)
def test_partitions_and_their_combination(shared_data, name, method):
    frame, r = load_reference(shared_data, name)
    tolerance = 1e-7 if method == "reml" else 1e-9
    for by, variables in r["by"].items():
        result = metalp.screen(frame, r["y"], by, True, features=r["variables"], method=method)
        found = {v["name"]: v["lp"] for v in result.to_dict()["variables"]}
        for variable, expected in variables.items():
            if not any(expected["combined"]):
                assert "no group" in result.set_aside[variable]
                continue
            parts = result[variable].evidence.groups
            cells = [expected["parts"][label] for label in parts.labels]
            assert parts.n.tolist() == [cell["n"] for cell in cells]
            lp = np.array([cell["lp"] for cell in cells], float)
            np.testing.assert_allclose(parts.lp[:, :, 0], lp, atol=1e-9, rtol=0)

            combined = [entry for entry in expected["combined"] if entry]
            for ours, theirs in zip(found[variable], combined, strict=True):
                fit = theirs[METHODS[method]]
                assert [ours[k] for k in ("j", "partitions", "n")] == [theirs[k] for k in "jkn"]
                assert ours["Q"] == pytest.approx(theirs["Q"], abs=1e-9)
                for key in ("estimate", "se", "ci_low", "ci_high", "p", "tau2"):
                    assert ours[key] == pytest.approx(fit[key], abs=tolerance), (by, variable, key)
                for key in ("I2", "I2_after"):
                    assert ours[key] == pytest.approx(fit[key], abs=1e-5)
                if theirs["k"] > 1:
                    assert ours["Q_p"] == pytest.approx(theirs["Q_p"], abs=1e-9)


def test_stein_shrinkage(shared_data):
    frame = pd.read_csv(shared_data / "metalp" / "stein_baseball.csv")
    fit = metalp.meta_analyze(frame.arcsine, 1 / frame.at_bats, "dl")
    shrunk = fit.shrink(frame.arcsine, 1 / frame.at_bats)
    np.testing.assert_allclose((np.sin(shrunk) + 1) / 2, frame.shrunk_dl, atol=1e-9, rtol=0)


def test_berkeley_admissions_report_simpsons_paradox(shared_data):
    frame, _ = load_reference(shared_data, "ucb_admissions")
    pooled = metalp.screen(frame[["male"]], frame.admitted)
    assert pooled["male"].differs == "location: higher where admitted is 1"

    result = metalp.screen(frame[["male"]], frame.admitted, frame.dept)
    low, high = result["male"].lp[0].distribution.interval()
    assert result.selected == []
    assert low < 0 < high
    assert "pooled data say otherwise about male" in result.notes[0]
    assert "+0.143" in result.notes[0]

    by_chance = metalp.screen(frame[["male"]], frame.admitted, frame.fold)
    assert not by_chance["male"].pooled_disagrees
