"""When a center holds queries, and what it recovers after a restart, in virtual time."""

import contextlib
import itertools
import json
import tracemalloc

import pytest

from fusion_center.client import messages as requests
from fusion_center.client.records import Answer, Event, RoundRecord
from fusion_center.core.state_machine import CenterStateMachine
from fusion_center.server.event_log import EventLogWriter
from fusion_center.server.recovery import read_previous_run
from fusion_center.server.service import restore_previous_run
from fusion_center.state.rate_limiter import PeerRateLimiter
from fusion_center.state.sensor_registry import NodeAuthorization
from protocol.example import Example
from sensor_node.session import SensorIdentity
from sensor_node.state_machine import SensorStateMachine
from tests.support.in_memory_network import InMemoryNetwork

WINDOW_S, TIMEOUT_S = 2, 10


class VirtualDeployment(InMemoryNetwork):
    """A long-running center with a record file, and one client."""

    def __init__(self, record_path):
        super().__init__()
        self.record_path, self.event_log = str(record_path), None
        self._routes = (b"%d" % number for number in itertools.count())
        self.restart_center()

    def restart_center(self):
        if self.event_log:
            self.event_log.write(self.events + self.center.take_output().events)
            self.events, self.responses = [], []
            self.event_log.close()
        self.center, self.now = (
            CenterStateMachine(self.center.outbox.epoch + 1, timeout_s=TIMEOUT_S),
            0.0,
        )
        self.event_log, previous_run = (
            EventLogWriter(self.record_path),
            read_previous_run(self.record_path),
        )
        restore_previous_run(self.center, previous_run, WINDOW_S)
        self.event_log.write_start(**previous_run.to_start_fields())
        disconnected, self.sensors = self.sensors, {}
        return list(disconnected.values())

    def connect(self, *sensors):
        for sensor in sensors:
            self.connect_sensor(sensor, next(self._routes))
        return self.run(0.1)

    def kill_oldest_sensor(self):
        self.disconnect_sensor(next(iter(self.sensors)))

    def send_request(self, request):
        self.center.handle_request(b"client", requests.CODEC.encode(request), self.now)

    def send_query(self, point=(0.0,), cohort=None, tag=1):
        self.send_request(requests.QueryRequest(tag, {"k": 1}, cohort, 0, (point,)))

    def get_replies(self, reply_type):
        replies = [requests.CODEC.decode(frame) for _, frame in self.responses]
        return [reply for reply in replies if isinstance(reply, reply_type)]

    def get_live_counts(self):
        return [Answer(*reply.answer).live for reply in self.get_replies(requests.AnswerResponse)]

    def get_status(self):
        return self.center.get_status(self.now, sensors=True)


@pytest.fixture
def deployment(tmp_path):
    deployment = VirtualDeployment(tmp_path / "record.jsonl")
    yield deployment
    deployment.event_log.close()


def make_sensors(row_ids, **identity_fields):
    return [
        SensorStateMachine(
            SensorIdentity("pi", -1 - row_id, **identity_fields),
            Example(row_id, (1.0 * row_id,), 0),
        )
        for row_id in row_ids
    ]


def test_query_at_first_start_waits_for_the_last_sensor(deployment):
    deployment.send_query()
    for sensor in make_sensors(range(15)):
        deployment.connect(sensor).run(0.4)
    assert deployment.get_status()["forming"]
    assert deployment.run(WINDOW_S).get_live_counts() == [15]
    assert not deployment.get_status()["forming"]


@pytest.mark.parametrize("existing_count", [0, 4])
def test_burst_of_joins_holds_queries_on_an_old_center(deployment, existing_count):
    deployment.connect(*make_sensors(range(existing_count))).run(TIMEOUT_S + 1)
    deployment.connect(*make_sensors([10, 11])).send_query()
    deployment.run(1).connect(*make_sensors(range(12, 20)))
    assert deployment.run(WINDOW_S + 0.2).get_live_counts() == [existing_count + 10]


def test_steady_churn_holds_no_query(deployment):
    deployment.connect(*make_sensors(range(8))).run(WINDOW_S + 0.1)
    for query_count, sensor in enumerate(make_sensors(range(8, 28)), 1):
        deployment.kill_oldest_sensor()
        deployment.connect(sensor).send_query()
        assert deployment.run(0.3).get_live_counts() == [8] * query_count


def test_replacing_every_sensor_every_second_starves_no_query(deployment):
    for second in range(12):
        while deployment.sensors:
            deployment.kill_oldest_sensor()
        deployment.connect(*make_sensors(range(4 * second, 4 * second + 4))).send_query()
        assert len(deployment.run(0.8).get_live_counts()) >= second - WINDOW_S


def test_endless_growth_holds_queries_for_a_bounded_time(deployment):
    deployment.send_query()
    for sensor in make_sensors(range(2 * TIMEOUT_S)):
        deployment.connect(sensor).run(0.9)
    assert len(deployment.get_live_counts()) == 1


def test_held_queries_are_validated_on_release_and_can_be_cancelled(deployment):
    deployment.send_query(tag=1)
    deployment.send_request(requests.CancelRequest(1))
    deployment.send_query(point=(0.0, 0.0), tag=2)
    deployment.send_query(tag=3)
    deployment.connect(*make_sensors([0])).run(WINDOW_S + 0.2)
    assert deployment.get_replies(requests.InvalidRequestResponse) == [
        (2, "the query has 2 features, the sensors 1")
    ]
    assert [reply.tag for reply in deployment.get_replies(requests.AnswerResponse)] == [3]


def test_restarted_center_awaits_a_late_sensor_and_keeps_names_and_ids(deployment):
    def get_ids_by_name():
        return {sensor["name"]: sensor["id"] for sensor in deployment.get_status()["sensors"]}

    # The ids of these depend on the order of joining.
    unnumbered = [
        SensorStateMachine(SensorIdentity("pi", -100 - i), Example(None, (1.0,), 0))
        for i in range(3)
    ]
    deployment.connect(*make_sensors(range(3)), *unnumbered).run(1)
    expected_ids = get_ids_by_name()
    deployment.restart_center()
    deployment.restart_center()  # before any sensor has returned
    deployment.send_query()
    deployment.connect(*reversed(unnumbered), *make_sensors([2, 1])).run(TIMEOUT_S - 2)
    assert (deployment.get_status()["awaited"], deployment.get_live_counts()) == (["pi/0"], [])
    deployment.connect(*make_sensors([0])).run(0.2)
    assert deployment.get_live_counts() == [6]
    assert get_ids_by_name() == expected_ids


def test_sensor_that_never_returns_is_lost_by_name_and_not_awaited_again(deployment):
    deployment.connect(*make_sensors(range(4))).kill_oldest_sensor()
    deployment.restart_center()
    assert deployment.get_status()["awaited"] == ["pi/1", "pi/2", "pi/3"]
    deployment.connect(*make_sensors([1, 3, 7, 8])).send_query()
    deployment.send_request(requests.SettleRequest(2))
    deployment.run(TIMEOUT_S + 1)
    (settled,) = deployment.get_replies(requests.RecordsResponse)
    assert RoundRecord.from_wire(settled.records[-1]).absent == (2,)
    (lost,) = [sensor for sensor in deployment.get_status()["sensors"] if sensor["state"] == "lost"]
    assert (lost["name"], lost["id"]) == ("pi/2", 2)
    assert "did not return within 10 s" in lost["trouble"]
    deployment.restart_center()
    assert sorted(deployment.get_status()["awaited"]) == ["pi/0", "pi/1", "pi/3", "pi/4"]


def test_new_process_takes_an_awaited_slot_if_its_key_has_no_other(deployment):
    deployment.connect(*make_sensors([0])).restart_center()
    (sensor,) = make_sensors([5])
    hello = sensor.session.build_hello()._replace(token=b"token")
    deployment.center.membership.on_hello(
        b"route", hello, NodeAuthorization("pi", 1), deployment.now
    )
    assert [(sensor["name"], sensor["id"]) for sensor in deployment.get_status()["sensors"]] == [
        ("pi/0", 5)
    ]


@pytest.mark.parametrize("source", ["sensors", "record"])
def test_names_of_assigned_features_survive_restarts(deployment, tmp_path, source):
    deployment.connect(SensorStateMachine(SensorIdentity("pi", accepts_rows=True)))
    row = Example(0, (1.0, 2.0), 3.0).to_bytes()
    deployment.send_request(requests.AssignRowsRequest(1, (row,), ("x", "y")))
    deployment.run(0.2)
    if source == "sensors":
        deployment.record_path = str(tmp_path / "other.jsonl")
    (sensor,) = deployment.restart_center()
    if source == "record":
        sensor.session.identity = sensor.session.identity._replace(
            features=()
        )  # as a node of 0.2.0 has it
    deployment.restart_center()
    assert deployment.connect(sensor).get_status()["features"] == ("x", "y")


def test_assigned_cohort_is_queried_without_waiting_for_the_window(deployment):
    deployment.connect(SensorStateMachine(SensorIdentity("pi", accepts_rows=True)))
    deployment.send_request(requests.AssignRowsRequest(1, (Example(0, (1.0,), 3.0).to_bytes(),)))
    deployment.run(0.2).send_query(
        cohort=deployment.get_replies(requests.SuccessResponse)[0].body["cohort"]
    )
    assert deployment.run(0.2).get_live_counts() == [1]


@pytest.mark.parametrize(
    ("features", "target", "expected_reason"),
    [
        (("Soil Depth",), "ZINC", None),
        ((), "", None),
        (("x",), "zinc", "the features soil_depth, but this one has x"),
        (("soil_depth",), "copper", "the target zinc, but this one has copper"),
    ],
)
def test_other_column_names_are_refused(deployment, features, target, expected_reason):
    deployment.connect(*make_sensors([0], features=("soil_depth",), target="zinc"))
    deployment.connect(*make_sensors([1]))
    (sensor,) = make_sensors([2], features=features, target=target)
    deployment.connect(sensor)
    assert deployment.get_status()["live"] == (2 if expected_reason else 3)
    assert expected_reason is None or expected_reason in sensor.session.refusal

    deployment.kill_oldest_sensor()  # its names go with it
    (sensor,) = make_sensors([3], features=features, target=target)
    deployment.connect(sensor)
    assert (sensor.session.refusal, sensor.session.welcome.id) == (None, 3)


def test_record_of_0_2_0_with_a_truncated_line_opens(tmp_path):
    content = (
        '{"event":"started","format":1,"epoch":7}\n'
        '{"event":"joined","at":0.4,"id":0,"name":"pi/0","host":"pi","state":"live","serves":true,'
        '"cohort":0,"accepts_rows":false,"has_table":false,"trouble":"","live":1}\n'
        '{"event":"dealt","at":0.5,"cohort":9,"rows":1}\n'
        '{"event":"lost","at":0.6,"id":0,"na'
    )
    (path := tmp_path / "record.jsonl").write_text(content)
    deployment = VirtualDeployment(path)
    deployment.event_log.close()
    assert deployment.get_status()["awaited"] == []
    assert path.read_text().startswith(content + '\n{"event":"started"')


@pytest.mark.parametrize(
    ("first_status", "final_status", "unaccounted"),
    [("unverified", "ok", []), ("ok", "unverified", [4]), ("unverified", "unverified", [4])],
)
def test_record_ends_with_the_final_status(deployment, first_status, final_status, unaccounted):
    deployment.connect(*make_sensors([0])).send_query()
    deployment.send_request(requests.SettleRequest(2))
    (settled,) = deployment.run(WINDOW_S + 1).get_replies(requests.RecordsResponse)
    record = RoundRecord.from_wire(settled.records[-1])
    first_answer = record.answer._replace(status=first_status)
    final_answer = record.answer._replace(status=final_status, unaccounted=unaccounted)
    deployment.event_log.write(
        [
            Event("answered", 0, {"point": (0.0,), "answer": first_answer}),
            Event("settled", 1, {"records": [record._replace(answer=final_answer)]}),
        ]
    )
    with open(deployment.record_path) as file:
        last_line = json.loads(file.readlines()[-1])
    assert (last_line["status"], last_line.get("unaccounted", [])) == (final_status, unaccounted)


def test_rate_limiter_forgets_idle_peers_but_not_a_flooding_one():
    limiter, accepted_count = PeerRateLimiter(per_second=10), 0
    with contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for step in range(5_000):
            assert limiter.try_acquire(step, now=step / 50)
            accepted_count += limiter.try_acquire("flooding", now=step / 50)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    assert accepted_count == pytest.approx(10 * (100 + 1), abs=1)  # 100 s, and the burst
    assert retained_bytes < 50_000  # 5,000 buckets take ten times as much
