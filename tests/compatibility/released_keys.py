"""Collects the keys and file names of released formats, most of which derive from Python names.

It uses only the command line and HTTP, so it runs against any release. To write a release's
keys.json and record.jsonl:

    python -m tests.compatibility.released_keys RELEASE_SOURCE tests/compatibility/VERSION
"""

import contextlib
import json
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import httpx

from protocol.transport.address import Address
from tests.support.datasets import read_rows
from tests.support.loopback_deployment import TIMEOUT_S, LoopbackDeployment, wait_until

OPEN_MAPPINGS = ("hosts", "statuses")  # whose keys are data


def list_key_paths(value, prefix=""):
    """The dotted path of every key in a JSON value. The items of a list share their paths."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    paths = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        paths.add(prefix + key)
        if key not in OPEN_MAPPINGS:
            paths |= list_key_paths(item, f"{prefix}{key}.")
    return paths


def run_command(deployment, command):
    process = deployment.run_cli(*command.split())
    assert process.returncode == 0, process.stderr
    return process.stdout


def collect_center_keys(deployment):
    """Runs a center with keys, at which sensors join, answer, take rows, leave and are lost."""
    directory, keys = deployment.directory, defaultdict(set)
    run_command(deployment, "enroll pi1 --sensors 3 --center 127.0.0.1 --keys keys")
    for name in ("keys/center.key", "keys/client.key", "keys/admitted/pi1.json", "pi1/node.key"):
        keys[name] = list_key_paths(json.loads((directory / name).read_text()))
    keys["pi1/"] = {path.name for path in (directory / "pi1").iterdir()}
    keys["pi1/enrolment.json"] = list_key_paths(
        json.loads((directory / "pi1" / "enrolment.json").read_text())
    )

    options = "--listen 127.0.0.1:0 --keys keys --record record.jsonl --timeout 2 --page 0"
    center = deployment.start_process("nearfirst", "center", *options.split())
    center.wait_for_log("http://")
    deployment.address = Address.from_string(re.search(r"listening on (\S+)", center.log)[1])
    deployment.environment["NEARFIRST_KEY"] = "keys/client.key"
    sensor = deployment.start_sensor_at(7, "--key", "pi1/node.key")
    center.wait_for_log("joined")
    keys["query --json"] = list_key_paths(json.loads(run_command(deployment, "query 6 --json")))
    status = json.loads(run_command(deployment, "query --status --json"))
    keys["query --status --json"] = list_key_paths(status)

    with httpx.Client(timeout=TIMEOUT_S, trust_env=False) as http_client:
        url = re.search(r"http://[\d.:]+", center.log)[0]
        paths = http_client.get(f"{url}/api/openapi.json").json()["paths"]
    keys["operation ids"] = {
        operation["operationId"] for methods in paths.values() for operation in methods.values()
    }

    recipient = deployment.start_sensor("--accept-rows", "--key", "pi1/node.key")
    center.wait_for_log("joined", times=2)
    run_command(deployment, "run --sensors 1 --queries 2 --out run")
    sensor.terminate()
    recipient.kill()
    wait_until(lambda: deployment.read_events("left") and deployment.read_events("lost"))
    center.terminate()
    center.wait_for_exit()
    for event in map(json.loads, deployment.record.read_text().splitlines()):
        keys[f"record: {event['event']}"] |= list_key_paths(event)
    return keys


def collect_output_keys(deployment):
    directory, keys = deployment.directory, {}
    run_command(deployment, "simulate --sensors 8 --queries 5 -k 2 --link wifi --bits 2 --out run")
    run_command(deployment, "reproduce --effort 0.01 --out reproduce")
    for name in ("run", "reproduce"):
        keys[f"{name}/"] = {path.name for path in (directory / name).iterdir()}
        for path in (directory / name).glob("*.csv"):
            keys[f"{name}/{path.name}"] = set(read_rows(path)[0])
    keys["run/summary.json"] = list_key_paths(
        json.loads((directory / "run" / "summary.json").read_text())
    )
    keys["message kinds"] = {row["kind"] for row in read_rows(directory / "run" / "messages.csv")}
    return keys


COLLECTORS = {"center": collect_center_keys, "output": collect_output_keys}


def main(release_source, output_directory):
    keys = {}
    for group, collect_keys in COLLECTORS.items():
        with (
            tempfile.TemporaryDirectory() as directory,
            contextlib.closing(LoopbackDeployment(Path(directory))) as deployment,
        ):
            deployment.environment["PYTHONPATH"] = str(release_source.resolve())
            collected = collect_keys(deployment)
            keys[group] = {name: sorted(collected[name]) for name in sorted(collected)}
            if deployment.record.exists():
                shutil.copy(deployment.record, output_directory)
    (output_directory / "keys.json").write_text(json.dumps(keys, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
