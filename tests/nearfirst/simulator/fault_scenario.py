"""One seeded fault scenario: a small network answers queries under faults, and then recovers.

    python -m tests.nearfirst.simulator.fault_scenario SEED [LAST_SEED]

prints the trace of one scenario, or runs every seed up to LAST_SEED. Expected values come from
the recorded messages and from brute force, never from the center.
"""

import contextlib
import math
import random
import sys
import traceback
from collections import Counter

import numpy as np

from nearfirst.engines.simulator import Simulator
from nearfirst.engines.simulator.event_loop import Phase
from protocol.errors import NetworkError, UsageError
from protocol.links import Link
from protocol.settings import Settings
from protocol.wire.messages import Label, Query
from tests.support.datasets import get_positions_by_id, is_nearest, make_dataset

BATCH_COUNT, BATCH_SIZE = 3, 4
MAX_TOLERATED_PAUSE_S = 8  # of the center; after a longer one, a client may time out
FAULTS = ("message faults", "pause", "crash", "power failure", "restart", "clock jump", "slowdown")
CENTER_FAULTS = ("pause center", "restart center")


class FaultScenario:
    def __init__(self, seed, write_line=lambda line: None):
        self.random = rng = random.Random(seed)
        self.write_line, self.counts = write_line, Counter()  # of faults and their consequences
        n, dimension = rng.randint(3, 12), rng.choice([1, 2, 5])
        x = np.random.default_rng(seed).random((n + 40, dimension)).round(rng.choice([1, 9, 9]))
        # Each set of sensors has its own sum of labels.
        self.training, self.points = make_dataset(x[:n], 2.0 ** np.arange(n)), x[n:]
        self.positions, self.query_count = get_positions_by_id(self.training), 0
        name = rng.choice(["lan", "lan", "lan", "wifi", "ieee802154", "ieee802154", "lora"])
        self.link = Link.from_options(name, loss=rng.choice([0, 0, 0.05, 0.2]), seed=seed)
        self.time_unit_s = max(0.002, self.link.compute_round_trip_s(100, 30))
        self.settings = Settings(
            access=rng.choice(["exact"] * 5 + ["poll", "paper", "kernel"]),
            k=rng.randint(1, n - 1),
            in_flight=rng.choice([1, 4]),
            deadline_s=1_000 * self.time_unit_s,
            seed=seed,
        )
        self.rates = (0.0, 0.0, 0.0)  # of loss, duplication and reordering
        self.serial_by_round = {}  # by epoch and round
        self.started_rounds = set()
        self.serving_ids = {}  # at each query's first broadcast, by epoch and serial
        self.label_copy_counts = Counter()  # of labels on the wire, by epoch, serial and sensor
        self.center_paused_s = 0.0
        self.are_faults_active = True
        self.has_prior_queries = not self.link.is_emulated and seed % 3 > 0
        write_line(f"{n} sensors, {dimension} features, {self.link}\n{self.settings}")

    def run(self):
        with Simulator(self.link, is_eager=True).start_network(self.training) as self.network:
            self.driver = self.network.driver
            self.timeout_s = self.network.center.registry.timeout_s
            if self.has_prior_queries:  # so that queries go to some sensors only
                list(self.network.client.submit_queries(self.points[-20:].tolist(), Settings(k=2)))
                self.network.client.settle_queries()
            self.driver.on_events = self.check_events
            self.network.set_fault_injector(self.perturb_message)
            for _ in range(BATCH_COUNT):
                self.run_batch_with_faults()
            self.clear_faults()
            self.check_recovery()
        return self.counts

    # Fault injection

    def perturb_message(self, message, sensor_id):
        """Return the delay of each copy of `message`, and record what was sent."""
        rng, (loss, duplication, reordering) = self.random, self.rates
        count = 0 if rng.random() < loss else 1 + (rng.random() < duplication)
        delays = [
            (rng.random() < reordering) * self.time_unit_s * 10 ** rng.uniform(-1, 2)
            for _ in range(count)
        ]
        if type(message) is Query:
            self.serial_by_round[message.epoch, message.round] = message.serial
            if (message.epoch, message.round) not in self.started_rounds:
                self.started_rounds.add((message.epoch, message.round))
                cohort = self.network.center.registry.cohorts.get(0)
                ids = [entry.id for entry in cohort.serving.values()] if cohort else []
                self.serving_ids[message.epoch, message.serial] = ids
        elif type(message) is Label:
            serial = self.serial_by_round[message.epoch, message.round]
            self.label_copy_counts[message.epoch, serial, sensor_id] += count
        return delays

    def inject_fault(self, _):
        if not self.are_faults_active:
            return
        rng, network = self.random, self.network
        fault = rng.choice(3 * FAULTS + 6 * ("message faults",) + CENTER_FAULTS)
        process = network.get_sensor(rng.randrange(len(self.training)))
        duration_s = rng.choice(
            [5 * self.time_unit_s, 100 * self.time_unit_s, 1.5 * self.timeout_s]
        )
        match fault:
            case "message faults":
                self.rates = tuple(rng.choice([0, 0.1, 0.4]) for _ in range(3))
            case "pause":
                process.pause_process(duration_s)
            case "crash" | "power failure":
                process.kill_process(silently=fault == "power failure")
            case "restart":
                process.restart_process()
            case "clock jump":
                process.skew_clock(duration_s / 10, rng.uniform(-1e-4, 1e-4))
            case "slowdown":
                network.set_slowdown(rng.choice([1, 5, 30]))
            case "pause center":
                self.center_paused_s += duration_s
                network.pause_center(duration_s)
            case "restart center":
                network.restart_center()
        self.counts[fault] += 1
        self.log_event(f"{fault}: sensor {process.id}, {duration_s:.3g} s, rates {self.rates}")

    def run_batch_with_faults(self):
        self.inject_fault(None)
        for _ in range(self.random.randint(1, 4)):
            time_s = self.network.now + self.time_unit_s * 10 ** self.random.uniform(-1, 2)
            self.driver.event_loop.schedule_event(time_s, Phase.RECEIVE, self.inject_fault, None)
        try:
            self.run_batch(self.settings)
        except (NetworkError, UsageError) as error:
            # The client may fail only if the center or all of its sensors were unavailable.
            self.log_event(f"the client failed: {error}")
            has_sensors = any(
                cohort.serving for cohort in self.network.center.registry.cohorts.values()
            )
            if (
                has_sensors
                and not self.counts["restart center"]
                and self.center_paused_s < MAX_TOLERATED_PAUSE_S
            ):
                raise
            self.network.advance_time(self.timeout_s / 2)

    def run_batch(self, settings):
        """Return the settled records of the next batch of points. Every round must end."""
        first, self.query_count = self.query_count, self.query_count + BATCH_SIZE
        points = self.points[first : self.query_count].tolist()
        with (
            self.network.connect() as client,
            self.assert_finishes_within(BATCH_SIZE * 2 * settings.deadline_s),
        ):
            answers = list(client.submit_queries(points, settings, first_serial=first))
            records = [record for record in client.settle_queries()[0] if not record.is_warmup]
        serials = list(range(first, self.query_count))
        assert sorted(answer.serial for answer in answers) == serials, (
            "not one answer for answer query"
        )
        assert sorted(record.answer.serial for record in records) == serials, (
            "not one record for record"
        )
        return records

    @contextlib.contextmanager
    def assert_finishes_within(self, duration_s):
        is_waiting = True

        def assert_finished(_):
            assert not is_waiting, "a round or a settlement never ended"

        self.driver.event_loop.schedule_event(
            self.network.now + duration_s + 20 * self.timeout_s,
            Phase.RECEIVE,
            assert_finished,
            None,
        )
        try:
            yield
        finally:
            is_waiting = False

    def clear_faults(self):
        self.log_event("clearing the faults")
        self.are_faults_active, self.rates = False, (0.0, 0.0, 0.0)
        self.network.set_slowdown(1)
        # The center still expects loss, but there is none.
        self.driver.propagation.link = self.link._replace(loss=0.0)
        if self.driver.uplink is not None:
            self.driver.uplink.link = self.driver.propagation.link
        # Also until delayed copies have arrived: a late Hello would replace a restarted process.
        self.network.advance_time(max(1.5 * self.timeout_s, 100 * self.time_unit_s))
        for sensor_id in self.positions:
            if self.network.get_sensor(sensor_id).machine is None:
                self.network.get_sensor(sensor_id).restart_process()
        self.network.advance_time(2.5 * self.timeout_s)

    # The invariants

    def check_events(self, events):
        for event in events:
            if event.kind == "answered":
                answer = event.details["answer"]
                self.log_event(f"answered {answer}")
                self.check_answer(answer)
                allowed_s = self.settings.deadline_s + self.center_paused_s
                assert answer.latency_s <= allowed_s + 1e-6, "a round exceeded its deadline"
            elif event.kind == "settled":
                for record in event.details["records"]:
                    self.check_record(record)
            else:
                self.log_event(
                    f"{event.kind} {event.details.get('id')} {event.details.get('trouble')}"
                )
            self.counts[event.kind] += 1

    def check_answer(self, answer):
        neighbors, epoch = answer.neighbors, self.network.center.outbox.epoch
        assert len(set(neighbors)) == len(neighbors), "a label counts twice"
        for sensor_id in neighbors:
            assert self.label_copy_counts[epoch, answer.serial, sensor_id], (
                "a label of another round counts"
            )
        if neighbors:
            assert math.isclose(
                answer.estimate, np.mean([2.0**sensor_id for sensor_id in neighbors])
            )
        for sensor_id, distance in zip(neighbors, answer.distances or (), strict=False):
            expected = math.dist(self.positions[sensor_id], self.points[answer.serial])
            assert math.isclose(distance, expected, abs_tol=1e-12), (
                "a distance is not of this round"
            )
        if self.settings.access != "kernel":
            assert len(neighbors) == answer.k or answer.status in ("partial", "unverified")
        if answer.distances is not None and answer.status != "unverified":
            ids = {*self.serving_ids[epoch, answer.serial], *neighbors}
            positions, k = (
                {sensor_id: self.positions[sensor_id] for sensor_id in ids},
                min(answer.k, len(ids)),
            )
            assert is_nearest(positions, self.points[answer.serial], neighbors, k), "a wrong answer"

    def check_record(self, record):
        if record.is_warmup:
            return
        answer, epoch = record.answer, self.network.center.outbox.epoch
        self.check_answer(answer)
        used = [label.sensor for label in record.labels if label.outcome == "used"]
        assert sorted(used) == sorted(answer.neighbors), "the labels used are not the neighbors"
        arrived = Counter(label.sensor for label in record.labels if label.at_s is not None)
        for sensor_id, count in arrived.items():
            assert count <= self.label_copy_counts[epoch, answer.serial, sensor_id], (
                "more labels arrived than were sent"
            )
        self.counts.update([answer.status, *{f"label {label.outcome}" for label in record.labels}])
        self.counts["multicast"] += record.asked is not None

    def check_recovery(self):
        assert self.network.client.get_status()["live"] == len(self.positions), (
            "a sensor did not rejoin"
        )
        settings = Settings(k=self.settings.k, deadline_s=self.settings.deadline_s)
        self.settings = settings
        for record in self.run_batch(settings):
            answer = record.answer
            point = self.points[answer.serial]
            assert is_nearest(self.positions, point, answer.neighbors, settings.k), (
                f"wrong: {answer}"
            )
            assert not record.ledgers_missing

    def log_event(self, text):
        self.write_line(f"{self.network.now:11.6f} s  {text}")


def run_scenario(seed):
    """Return the counts of the scenario's faults and their consequences."""
    try:
        return FaultScenario(seed).run()
    except Exception as error:
        error.add_note(f"Replay it: python -m tests.nearfirst.simulator.fault_scenario {seed}")
        raise


def main(first, last=None):
    if last is None:
        FaultScenario(first, print).run()
        return 0
    failure_count = 0
    for seed in range(first, last + 1):
        try:
            run_scenario(seed)
        except Exception as error:
            failure_count += 1
            print("".join(traceback.format_exception_only(error)), end="", flush=True)
    print(f"{failure_count} of {last - first + 1} scenarios failed")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
