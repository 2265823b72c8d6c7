"""What CURVE costs in bytes and time: an open center and an authenticated one, interleaved.

    python benchmarks/curve.py [--sensors 100] [-k 10] [--turns 10]

Both hold the same rows, uniform in a square, and get the same queries. Bytes are those on the
TCP stream. The first turn is a warm-up, and is discarded.
"""

import argparse
import contextlib
import operator
import random
import statistics
from collections import defaultdict

from deployed import LoopbackDeployment

from fusion_center.client.client import Client
from nearfirst.common.progress import ignore_progress
from nearfirst.engines.waiting import wait_for_sensors
from protocol.example import Example
from protocol.settings import Settings

QUERIES_PER_TURN = 40
METRIC_NAMES = ("labels", "bytes up", "bytes down", "latency ms")


def measure_turn(client: Client, points: list[list[float]], settings: Settings) -> list[float]:
    """METRIC_NAMES for one turn: means per query, and the median latency."""
    records = client.run_queries(points, settings).collect_records()
    records = [record for record in records if not record.is_warmup]
    labels = [label for record in records for label in record.labels]
    downlink_bytes = sum(
        b.wire_bytes * b.deliveries for record in records for b in record.broadcasts
    )
    totals = (len(labels), sum(label.wire_bytes for label in labels), downlink_bytes)
    latency_ms = 1e3 * statistics.median(record.answer.latency_s for record in records)
    return [*(total / len(records) for total in totals), latency_ms]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sensors", type=int, default=100)
    parser.add_argument("-k", type=int, default=10)
    parser.add_argument("--turns", type=int, default=10)
    options = parser.parse_args()
    draw, ids = random.Random(0).random, list(range(options.sensors))
    rows = [Example(sensor_id, (draw(), draw()), draw()) for sensor_id in ids]
    measured = defaultdict(list)
    with contextlib.ExitStack() as stack:
        clients = {}
        for uses_curve in (False, True):
            deployment = stack.enter_context(LoopbackDeployment(authenticated=uses_curve))
            deployment.start_sensors("--accept-rows", f"--sensors={len(rows)}")
            deployment.wait_until_live(len(rows))
            client = clients[uses_curve] = stack.enter_context(deployment.connect())
            wait_for_sensors(client, client.assign_rows(rows), ids, ignore_progress)
        for turn in range(1 + options.turns):
            points = [[draw(), draw()] for _ in range(QUERIES_PER_TURN)]
            for access in ("exact", "poll"):
                for uses_curve in (turn % 2 == 0, turn % 2 == 1):
                    metrics = measure_turn(
                        clients[uses_curve], points, Settings(access, k=options.k)
                    )
                    measured[access, uses_curve] += [metrics] if turn else []

    print(f"{'Median of turns':<18}{'open':>10}{'CURVE':>10}   ratio (min, max)")
    for access in ("exact", "poll"):
        for column, name in enumerate(METRIC_NAMES):
            plaintext, curve = (
                [row[column] for row in measured[access, key]] for key in (False, True)
            )
            ratios = list(map(operator.truediv, curve, plaintext))
            print(
                f"{access:<6}{name:<12}{statistics.median(plaintext):10,.1f}"
                f"{statistics.median(curve):10,.1f}   {statistics.median(ratios):.2f}"
                f" ({min(ratios):.2f}, {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
