"""Flags, variables and --vary, as they are derived from `Option` fields."""

import json
import os

import pytest
import typer

from nearfirst.cli.application import app
from nearfirst.cli.options import LinkGroup, ReadOptionsGroup, SettingsGroup
from nearfirst.cli.typer_adapter import accept_variables
from nearfirst.tables.options import ReadOptions
from protocol.links import Link
from protocol.settings import Settings


@accept_variables
def return_groups(*, settings: SettingsGroup, link: LinkGroup, reading: ReadOptionsGroup):
    return settings, link, reading


def parse_groups(command_line):
    application = typer.Typer()
    application.command()(return_groups)
    return typer.main.get_command(application).main(command_line.split(), standalone_mode=False)


@pytest.fixture(autouse=True)
def empty_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NEARFIRST_")]:
        monkeypatch.delenv(name)


def test_absent_flags_select_the_defaults_of_the_classes():
    assert parse_groups("") == (Settings(), Link(), ReadOptions())


def test_flags_reach_their_fields():
    assert parse_groups(
        "-k 3 --bits 2 --range -1:4 --deadline 7 --in-flight 5 --broadcast --seed 9 "
        "--delay 20 --loss 0.1 --missing MM --missing -999 --header-row 0"
    ) == (
        Settings(k=3, bits=2, range=(-1, 4), deadline_s=7, in_flight=5, broadcast=True, seed=9),
        Link(delay_s=0.02, loss=0.1, seed=9),
        ReadOptions(missing=("MM", "-999"), header_row=0),
    )


def test_variables_are_named_after_flags_and_flags_take_precedence(monkeypatch):
    variables = {"K": "4", "DEADLINE": "7", "BITS": "2", "RANGE": "3", "BROADCAST": "yes"}
    for name, text in {**variables, "SEED": "5", "MISSING": f"a{os.pathsep}b"}.items():
        monkeypatch.setenv(f"NEARFIRST_{name}", text)
    assert parse_groups("-k 2 --seed 0") == (
        Settings(k=2, deadline_s=7, bits=2, range=(-3, 3), broadcast=True),
        Link(),
        ReadOptions(missing=("a", "b")),
    )


def test_vary_converts_values_to_the_types_of_their_fields(tmp_path, capsys):
    arguments = (
        "sweep --vary range=2,0:1 --vary broadcast=0,1 --vary deadline=5 --vary link=wifi "
        "--bits 1 --sensors 5 --queries 2 --repeats 2 --jobs 1 --json --out"
    )
    typer.main.get_command(app).main([*arguments.split(), str(tmp_path)], standalone_mode=False)
    rows = json.loads(capsys.readouterr().out)["table"]
    assert {(row["range"], row["broadcast"], row["deadline"], row["link"]) for row in rows} == {
        (label_range, broadcast, 5.0, "wifi")
        for label_range in (2.0, "0:1")
        for broadcast in (False, True)
    }
