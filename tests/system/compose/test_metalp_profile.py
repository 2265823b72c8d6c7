"""`docker compose --profile metalp`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from metalp import screen
from tests.support.compose_project import OWNER_UID, run_docker

pytestmark = [pytest.mark.docker, pytest.mark.timeout(600)]

SITES = ["old town", "river", "uphill"]


def run_screen(project, *arguments, flags=()):
    output = project.run_compose(
        "--profile=metalp", "run", "--rm", "-T", *flags, "screen", *arguments
    )
    return json.loads(output[output.index("{\n") :])


def test_screening_selects_the_true_predictors_of_the_synthetic_clinics(fresh_project):
    arguments = "--target recovered --out runs/screened"
    fresh_project.start_services(
        "--attach-dependencies", "screen", profile="metalp", screen=arguments
    )
    assert (
        fresh_project.wait_for_output(r"screen.1 exited with code (\d+)", timeout_s=500)[1] == "0"
    ), fresh_project.output
    output_directory = fresh_project.directory / "runs/screened"
    result = json.loads((output_directory / "screening.json").read_text())
    selected = {entry["name"] for entry in result["variables"] if entry["selected"]}
    assert selected == {"age", "dose", "smokes"}
    assert len(result["network"]["answered"]) == len(fresh_project.list_containers("table")) == 6
    assert output_directory.stat().st_uid == OWNER_UID


def test_the_users_tables_match_local_screening_and_a_killed_node_is_reported(fresh_project):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(1500, 2)).round(3), columns=["lead", "noise"])
    table["ill"] = (table.lead + rng.normal(size=1500) > 0).astype(int)
    sites = np.repeat(SITES, 500)
    (directory := fresh_project.directory / "wells").mkdir()
    for site in SITES:
        table[sites == site].to_csv(path := directory / f"{site}.csv", index=False)
        path.chmod(0o600)
        shutil.chown(path, OWNER_UID)
    fresh_project.remove_services()  # as 1.29 needs before a setting changes
    fresh_project.environment["NEARFIRST_TABLES"] = "./wells"

    result = run_screen(fresh_project, "--target", "ill", "--json")
    assert sorted(result["network"]["answered"]) == ["old-town", "river", "uphill"]
    expected = screen(table[["lead", "noise"]], table.ill, groups=sites).to_dict()
    for actual, expected_variable in zip(result["variables"], expected["variables"], strict=True):
        assert actual["name"] == expected_variable["name"]
        for key in ("estimate", "se"):
            assert [lp[key] for lp in actual["lp"]] == pytest.approx(
                [lp[key] for lp in expected_variable["lp"]]
            )

    query_command = ("nearfirst", "query", "--status", "--json", "--key", "/keys/client.key")
    status = json.loads(fresh_project.exec_in_service("center", *query_command))
    (river,) = (sensor["host"] for sensor in status["sensors"] if sensor["name"] == "river/0")
    run_docker("kill", river)
    result = run_screen(
        fresh_project, "--target", "ill", "--wait", "1", "--json", flags=["--no-deps"]
    )
    assert result["network"]["missing"] == ["river"]


def test_more_than_six_tables_all_answer_a_second_screening(fresh_project):
    (directory := fresh_project.directory / "wards").mkdir()
    for ward in range(7):
        rows = "".join(f"{age},{int(age > 40 + ward)}\n" for age in range(80))
        (directory / f"ward{ward}.csv").write_text("age,ill\n" + rows)
    fresh_project.remove_services()
    fresh_project.environment |= {"NEARFIRST_TABLES": "./wards", "NEARFIRST_TABLE_COUNT": "7"}
    for _ in range(2):
        assert (
            len(run_screen(fresh_project, "--target", "ill", "--json")["network"]["answered"]) == 7
        )
