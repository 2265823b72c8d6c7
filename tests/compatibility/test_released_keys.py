"""Every key and file name that a release wrote is still written, and its key files still work."""

import json
import shutil
from pathlib import Path

import pytest
import zmq

from tests.compatibility.released_keys import COLLECTORS, run_command
from tests.support.loopback_deployment import deployment

__all__ = ["deployment"]

RELEASE_DIRECTORIES = sorted(path.parent for path in Path(__file__).parent.glob("*/keys.json"))


def read_released_keys(release_directory, group):
    return json.loads((release_directory / "keys.json").read_text())[group]


@pytest.mark.parametrize("group", COLLECTORS)
def test_no_released_key_is_missing(deployment, group):
    actual = COLLECTORS[group](deployment)
    assert RELEASE_DIRECTORIES
    for release_directory in RELEASE_DIRECTORIES:
        expected = read_released_keys(release_directory, group)
        missing = {name: set(keys) - actual[name] for name, keys in expected.items()}
        assert {name: keys for name, keys in missing.items() if keys} == {}


def write_key_files(directory, field_names):
    """New key pairs, in files that have exactly the fields of the release."""
    center, owner, node = ([key.decode() for key in zmq.curve_keypair()] for _ in range(3))
    files = [
        ("keys/center.key", "keys/center.key", "", center, 0),
        ("keys/client.key", "keys/client.key", "owner", owner, 0),
        ("keys/admitted/owner.json", "keys/admitted/pi1.json", "owner", owner, 0),
        ("keys/admitted/pi1.json", "keys/admitted/pi1.json", "pi1", node, 1),
        ("node.key", "pi1/node.key", "pi1", node, 1),
    ]
    (directory / "keys" / "admitted").mkdir(parents=True)
    for path, template, name, (public, secret), sensor_count in files:
        values = {"format": 1, "name": name, "sensors": sensor_count, "center": ""}
        values |= {"public": public, "secret": secret, "center_public": center[0]}
        fields = {field: values[field] for field in field_names[template]}
        (directory / path).write_text(json.dumps(fields))
        (directory / path).chmod(0o600)


@pytest.mark.parametrize("release_directory", RELEASE_DIRECTORIES, ids=lambda path: path.name)
def test_center_accepts_released_key_files_and_appends_to_record(deployment, release_directory):
    write_key_files(deployment.directory, read_released_keys(release_directory, "center"))
    shutil.copy(release_directory / "record.jsonl", deployment.record)
    released_record = deployment.record.read_text()

    center = deployment.start_center("--keys", "keys")
    deployment.start_sensor_at(3, "--key", "node.key")
    center.wait_for_log("joined")
    answer = json.loads(run_command(deployment, "query 1 --json --key keys/client.key"))

    assert (answer["estimate"], answer["status"]) == (3, "ok")
    assert deployment.record.read_text().startswith(released_record)
    assert [event["encrypted"] for event in deployment.read_events("started")] == [True, True]
    assert deployment.read_events("answered")[-1]["estimate"] == 3
