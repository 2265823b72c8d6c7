"""The help, shell completion and the examples."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from nearfirst.cli.application import app

ROOT = Path(__file__).parents[3]
COMMANDS = typer.main.get_command(app).commands


def read_stdout(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def test_help_lists_the_commands_and_imports_no_slow_module():
    script = (
        "import atexit, sys, nearfirst.cli\n"
        "atexit.register(lambda: print(*sys.modules))\n"
        "nearfirst.cli.main()"
    )
    text, loaded = read_stdout(sys.executable, "-c", script, "--help").strip().rsplit("\n", 1)
    assert all(name in text for name in COMMANDS)
    assert "bool" not in text  # a switch takes no value
    assert not {"numpy", "pyarrow", "scipy", "fastapi", "matplotlib"} & set(loaded.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example_with_options_that_exist(name):
    examples = re.findall(rf"nearfirst {name}\b(.*)", COMMANDS[name].help.partition("Example")[2])
    assert examples
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(example, comments=True))


@pytest.mark.parametrize(
    ("typed_text", "expected"),
    [
        ("sim", ["simulate"]),
        ("run --stand", ["--standardize"]),
        ("screen a.csv --she", ["--sheet"]),
        ("run --link l", ["lan", "lora"]),
    ],
)
def test_bash_completes(typed_text, expected, tmp_path):
    script = f"""
        eval "$(nearfirst --show-completion)"
        COMP_WORDS=(nearfirst {typed_text}) COMP_CWORD={len(typed_text.split())}
        _nearfirst_completion nearfirst
        echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert read_stdout("bash", "-c", script, env=os.environ | {"PATH": path}).split() == expected


def test_ascii_terminal_gets_escaped_characters(tmp_path):
    (tmp_path / "a.csv").write_text("é,y\n1,2\n3,4\n", encoding="utf-8")
    command = ["enroll", "pi", "a.csv", "--target", "y", "--keys", "keys"]
    ascii_environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert r"'\xe9'" in read_stdout(
        sys.executable, "-m", "nearfirst", *command, cwd=tmp_path, env=ascii_environment
    )


def test_the_screening_example_selects_the_generated_effects():
    overall, by_country = read_stdout(sys.executable, ROOT / "examples" / "screen_table.py").split(
        "By c"
    )
    for text, has_parking in ((overall, True), (by_country, False)):
        rows = [line for line in text.splitlines() if line.startswith("  ")]
        selected = {row.split()[0] for row in rows if "not selected" not in row}
        assert selected - {"free_parking"} == {"price", "distance", "device"}
        assert ("free_parking" in selected) == has_parking


def test_every_example_is_run_by_some_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [path for path in (ROOT / "examples").glob("*.*") if path.name not in tests] == []
