"""The `metalp` profile. Each replica of `table` holds one table, and `screen` surveys them.

The tables are the files in the directory NEARFIRST_TABLES, or else synthetic clinics.
"""

import fcntl
import os
import sys
from pathlib import Path

from as_owner import KEYS, run_nearfirst, switch_to_owner

from protocol.console import log_message, run_with_exit_status
from protocol.errors import UsageError

NODE_LIST_FILE = "tables.txt"  # beside the client's key

_TABLE_DIRECTORY = Path("/tables")
_CLINICS = ("central", "coast", "east", "north", "south", "west")
_PATIENT_COUNT = 5_000
_TIMEOUT_S = 60


def list_tables() -> dict[str, Path | None]:
    """Paths by node name. A synthetic table has no file."""
    if not (table_directory := os.environ.get("NEARFIRST_TABLES")):
        return dict.fromkeys(_CLINICS)
    if not (files := sorted(_TABLE_DIRECTORY.glob("[!.]*")) if _TABLE_DIRECTORY.is_dir() else []):
        raise UsageError(
            f"NEARFIRST_TABLES must be a directory with a file for each node, got {table_directory}"
        )
    files_by_node: dict[str, Path | None] = {}
    for file in files:
        if (first := files_by_node.setdefault(file.stem.replace(" ", "-"), file)) != file:
            raise UsageError(f"{first} and {file} would give two nodes one name; rename one")
    return files_by_node


def generate_table(clinic: str) -> Path:
    """Recovery falls with age and smoking, and is best at a medium dose. The rest is noise."""
    import numpy as np

    from nearfirst.storage.csv_writer import write_csv

    rng = np.random.default_rng(_CLINICS.index(clinic))
    age, dose = rng.integers(18, 90, _PATIENT_COUNT), rng.gamma(9, 5, _PATIENT_COUNT).round(1)
    smokes = rng.random(_PATIENT_COUNT) < 0.25
    log_odds = rng.normal(1.5, 0.5) - (age - 50) / 30 - 0.6 * smokes - ((dose - 45) / 25) ** 2
    columns = {
        "age": age,
        "dose": dose,
        "smokes": np.where(smokes, "yes", "no"),
        "height": rng.normal(170, 9, _PATIENT_COUNT).round(),
        "ward": rng.choice(list("ABCD"), _PATIENT_COUNT),
        "recovered": (rng.logistic(size=_PATIENT_COUNT) < log_odds).astype(int),
    }
    path = Path("/tmp", f"{clinic}.csv")
    write_csv(
        path, list(columns), zip(*(column.tolist() for column in columns.values()), strict=True)
    )
    return path


def serve_table() -> None:
    """Replicas have no index, so each takes the first table whose key no other has locked."""
    for name, file in list_tables().items():
        lock = os.open(key := KEYS / f"{name}.key", os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            continue
        os.set_inheritable(lock, True)
        run_nearfirst(
            "table", file or generate_table(name), "--key", key, "--ready-file", "/tmp/ready"
        )
    log_message("every table is held by another container, so this one is not needed")


def screen_tables() -> None:
    names = ",".join((KEYS / NODE_LIST_FILE).read_text(encoding="utf-8").split())
    run_nearfirst("screen", "--expect", names, "--wait", _TIMEOUT_S, *sys.argv[2:])


if __name__ == "__main__":
    switch_to_owner()
    sys.exit(
        run_with_exit_status(
            "nearfirst", {"serve": serve_table, "screen": screen_tables}[sys.argv[1]]
        )
    )
