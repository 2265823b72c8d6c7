"""How soon a network is ready, and how much memory its sensors take. Linux only.

    python benchmarks/startup.py [--sensors 100] [--repeats 5]

Times run from the start of `nearfirst run`, on a CSV file, until every sensor can receive a query.
Exits with status 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from deployed import LoopbackDeployment

# The command, instrumented to print the time and its sensors' memory once they are ready.
INSTRUMENTED_COMMAND = """
import json, sys, time
from nearfirst import cli
from nearfirst.engines import local

def wait_and_measure(*arguments, wait=local.wait_for_sensors):
    wait(*arguments)
    ready_time_s = time.monotonic()
    import psutil
    sensors = [process for child in psutil.Process().children() for process in child.children()]
    pss = [process.memory_full_info().pss / 1e6 for process in sensors]
    print(json.dumps([ready_time_s, pss]), flush=True)

local.wait_for_sensors = wait_and_measure
cli.main()
"""


def measure_launch(directory, sensor_count):
    """Seconds until ready, and the megabytes (PSS) of the largest sensor."""
    table, rows = directory / "table.csv", np.random.default_rng().random((sensor_count + 5, 3))
    np.savetxt(table, rows, delimiter=",", header="a,b,y", comments="")
    options = [table, "--target=y", "--queries=5", f"--out={directory / 'run'}", "--overwrite"]
    start_time_s = time.monotonic()
    output = subprocess.check_output(
        [sys.executable, "-c", INSTRUMENTED_COMMAND, "run", *options], text=True
    )
    ready_time_s, pss = json.loads(output.splitlines()[0])
    assert len(pss) == sensor_count
    return ready_time_s - start_time_s, max(pss)


def measure_standalone_sensor_mb():
    with LoopbackDeployment() as deployment:
        sensor = deployment.start_sensors("--x=0.5", "--y=1")
        deployment.wait_until_live(1)
        return psutil.Process(sensor.pid).memory_info().rss / 1e6


def measure_help_s():
    start_time_s = time.monotonic()
    subprocess.check_output([Path(sys.executable).with_name("nearfirst"), "--help"])
    return time.monotonic() - start_time_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sensors", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    repeats, sensor_count = range(options.repeats), options.sensors
    with tempfile.TemporaryDirectory() as directory:
        ready_s, pss_mb = zip(
            *(measure_launch(Path(directory), sensor_count) for _ in repeats), strict=True
        )
    measurements = [
        (f"{sensor_count:,} sensors ready, s", ready_s, 2 if sensor_count <= 100 else 10),
        ("The largest launched sensor, MB of PSS", pss_mb, 5),
        (
            "`python -m sensor_node` with CURVE, MB resident",
            [measure_standalone_sensor_mb() for _ in repeats],
            20,
        ),
        ("`nearfirst --help`, s", [measure_help_s() for _ in repeats], 0.3),
    ]
    print("| | Median | Worst | Target |\n|---|---|---|---|")
    for name, values, target in measurements:
        print(f"| {name} | {np.median(values):.2f} | {max(values):.2f} | {target} |")
    return int(any(np.median(values) > target for _, values, target in measurements))


if __name__ == "__main__":
    sys.exit(main())
