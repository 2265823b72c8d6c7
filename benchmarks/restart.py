"""How soon authenticated sensors rejoin after their center is killed and restarted.

    python benchmarks/restart.py [--sensors 200] [--repeats 5]

The time runs from SIGKILL until every sensor is live, and includes the new center's start.
Exits with status 1 if any restart takes more than 10 s.
"""

import argparse
import statistics
import sys
import time

from deployed import LoopbackDeployment

TARGET_S = 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sensors", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    times_s = []
    with LoopbackDeployment() as deployment:
        deployment.start_sensors("--accept-rows", f"--sensors={options.sensors}")
        deployment.wait_until_live(options.sensors)
        for _ in range(options.repeats):
            kill_time_s = time.monotonic()
            deployment.center.kill()
            deployment.center.wait()
            deployment.start_center()
            deployment.wait_until_live(options.sensors)
            times_s.append(time.monotonic() - kill_time_s)
    median_s, max_s = statistics.median(times_s), max(times_s)
    print(f"{options.sensors} sensors back in {median_s:.1f} s (median), at worst {max_s:.1f} s")
    return int(max_s > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
